#!/usr/bin/env python3
"""Runs the PyTorch reference of V4 or V4.1 on a checkpoint folder or a GGUF file.

reference.py MODEL_DIR --text "It is a truth" --greedy 20
reference.py MODEL_DIR --ids 0,17,912 --trace --mtp --out dump.safetensors
reference.py MODEL_DIR --ids 0,17,912 --dspark --anchors 1,2 --out dump.safetensors
reference.py MODEL.gguf --ids 0,17,912 --packed --device cuda
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from deepseek4.network import Network, likeliest
from deepseek4.pieces import Notes
from deepseek41.loading import load


def integers(text: str) -> list[int]:
    return [int(piece) for piece in text.split(",")]


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path, help="checkpoint folder, or GGUF file (its first part)")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--ids", type=integers, help="comma-separated token ids")
    source.add_argument("--ids-file", type=Path, help='JSON file with an "ids" list')
    source.add_argument("--text", help="text to tokenise; no token is added to it")
    parser.add_argument("--out", type=Path, help="write ids and logits to this safetensors file")
    parser.add_argument("--trace", action="store_true", help="also write layer intermediates")
    parser.add_argument("--mtp", action="store_true", help="also write the draft logits")
    parser.add_argument(
        "--dspark",
        action="store_true",
        help="also write greedy DSpark drafts: ids, logits and confidences",
    )
    parser.add_argument(
        "--anchors", type=integers, help="comma-separated positions to draft from (default: all)"
    )
    parser.add_argument("--greedy", type=int, default=0, metavar="N", help="continue N tokens")
    parser.add_argument("--no-simulation", action="store_true", help="leave cached rows unrounded")
    parser.add_argument("--packed", action="store_true", help="expand weights per use (big models)")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--device", default="cpu")
    return parser


def compute(model: Network, ids: list[int], args: argparse.Namespace) -> Notes:
    """Everything that --out writes."""
    tokens, simulate = torch.tensor([ids], device=args.device), not args.no_simulation
    results: Notes = {"ids": tokens}
    taps: list[Tensor] = []
    hidden = model.hidden(tokens, simulate, results if args.trace else None, taps)
    results["logits"] = model.head(hidden)
    if args.mtp:
        results["mtp_logits"] = model.draft(tokens, simulate)
    if args.dspark:
        at = results["dspark_anchors"] = tokens.new_tensor([list(args.anchors)])
        block = model.draft_block(taps, at, likeliest(results["logits"]).gather(1, at), simulate)
        results |= {f"dspark_{name}": value for name, value in block._asdict().items()}
    return results


def main() -> None:
    parser = argument_parser()
    args = parser.parse_args()
    ids, tokenizer = args.ids, None
    if args.text is not None:
        if not args.model.is_dir():
            parser.error("--text needs a checkpoint folder; `rorqual tokenize` gives a GGUF's ids")
        tokenizer = Tokenizer.from_file(str(args.model / "tokenizer.json"))
        ids = tokenizer.encode(args.text).ids
    elif args.ids_file:
        ids = json.loads(args.ids_file.read_text())["ids"]
    model = load(args.model, args.device, getattr(torch, args.dtype), args.packed)
    if not ids or not all(0 <= token < model.cfg.vocab_size for token in ids):
        parser.error(f"need at least one token, with ids below {model.cfg.vocab_size}")
    if args.mtp and (len(ids) < 2 or not model.mtp or model.cfg.dspark_block_size):
        parser.error("--mtp needs two tokens and a checkpoint with an MTP block")
    args.anchors = args.anchors or range(len(ids))
    if args.dspark and not (
        model.cfg.dspark_block_size and all(0 <= t < len(ids) for t in args.anchors)
    ):
        parser.error(
            "--dspark needs a checkpoint with DSpark stages, and anchors within the prompt"
        )

    results = compute(model, ids, args)
    if args.out:
        save_file({k: v[0].cpu().contiguous().clone() for k, v in results.items()}, args.out)
    top = results["logits"][0, -1].log_softmax(-1).topk(5)
    report: dict[str, Any] = {
        "tokens": len(ids),
        "top_ids": top.indices.tolist(),
        "top_logprobs": [round(value, 6) for value in top.values.tolist()],
    }
    if args.greedy:
        report["greedy"] = model.greedy(ids, args.greedy, not args.no_simulation)
        if tokenizer:
            report["greedy_text"] = tokenizer.decode(report["greedy"], skip_special_tokens=False)
    print(json.dumps(report, ensure_ascii=False))


if __name__ == "__main__":
    main()
