#!/usr/bin/env python3
"""Counts the JSON Schemas in a folder that the server refuses as response formats, and checks
replies to a sample of the others with Python's jsonschema."""

import argparse
import collections
import json
import re
from pathlib import Path

import jsonschema  # type: ignore[import-untyped]

from server_process import PROGRAM, Json, ServerProcess

DEMO_MODEL = Path(__file__).resolve().parents[1] / "models/tiny-v4"


def request_for(schema: Json) -> Json:
    return {
        "messages": [{"role": "user", "content": "Give an example."}],
        "think": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
    }


def refusal(server: ServerProcess, schema: Json) -> str | None:
    """The keyword that is refused, or else the start of the reason."""
    with server.connect("/apply-template", request_for(schema)).getresponse() as response:
        reply = json.load(response)
    if "error" not in reply:
        return None
    message = reply["error"]["message"]
    keyword = re.search(r'"([$\w]+)"', message)
    return keyword[1] if keyword else message.split(":")[0]


def verdict(server: ServerProcess, schema: Json, settings: Json) -> str:
    (choice,) = server.call("/v1/chat/completions", request_for(schema) | settings)["choices"]
    if choice["finish_reason"] != "stop":
        return "cut off"
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER)
    return "valid" if validator.is_valid(json.loads(choice["message"]["content"])) else "invalid"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for *.json")
    parser.add_argument("--every", type=int, default=10, help="ask for a reply to every Nth schema")
    parser.add_argument("--max-bytes", type=int, default=4096, help="unless it is longer than this")
    parser.add_argument("--program", default=PROGRAM)
    parser.add_argument("--threads", default="1")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.rglob("*.json"))
    if not paths:
        raise SystemExit(f"{arguments.folder} has no *.json file")
    refusals: collections.Counter[str] = collections.Counter()
    verdicts: collections.Counter[str] = collections.Counter()
    options = ["-m", str(DEMO_MODEL), "-t", arguments.threads]
    with ServerProcess(arguments.program, options) as server:
        # The demo model knows no JSON. Favouring the closing marks brings its replies to an end.
        closers = [server.call("/tokenize", {"prompt": mark})["tokens"][0] for mark in '"]}']
        settings = {"temperature": 2, "max_tokens": 400, "logit_bias": dict.fromkeys(closers, 12)}
        for number, path in enumerate(paths):
            schema = json.loads(path.read_bytes())
            if reason := refusal(server, schema):
                refusals[reason] += 1
            elif number % arguments.every == 0 and len(json.dumps(schema)) <= arguments.max_bytes:
                found = verdict(server, schema, settings | {"seed": number})
                verdicts[found] += 1
                if found == "invalid":
                    print(f"invalid reply for {path}")
    print(f"{refusals.total()} of {len(paths)} refused ({refusals.total() / len(paths):.1%})")
    for reason, count in refusals.most_common():
        print(f"{count:6}  {reason}")
    print("replies:", ", ".join(f"{count} {name}" for name, count in verdicts.most_common()))
    raise SystemExit(verdicts["invalid"] > 0)


if __name__ == "__main__":
    main()
