#!/usr/bin/env bash
# The quality of `convert`'s files on the demo model: the table in docs/convert.md.
# Usage: bench/quality.sh RORQUAL CALIBRATION_TEXT HELDOUT_TEXT [GGUF]
# With a GGUF of the demo model, its mixture of types is measured too.
set -euo pipefail
rorqual=$1 calibration=$2 heldout=$3 mixed=${4:-}
model=$(dirname "$0")/../models/tiny-v4
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Prints the mean KL of the file that these options make, as a table's cell.
measure() {
    "$rorqual" convert "$model" --no-drafter -o "$work/model.gguf" "$@" >/dev/null
    "$rorqual" score -m "$work/model.gguf" --against "$model" -f "$heldout" --window 1024 --exact |
        awk '/mean KL/ { printf " %.4f |", $NF }'
}

row() {
    printf '| %s |' "$1"
    shift
    measure "$@" --imatrix "$work/all.imatrix"
    measure "$@" --calibrate "$calibration"
    echo " $(stat -c %s "$work/model.gguf") |"
}

"$rorqual" imatrix -m "$model" -f "$calibration" -o "$work/all.imatrix"
"$rorqual" imatrix -m "$model" -f "$calibration" --tokens 128 -o "$work/few.imatrix"

# The types that llama-quantize gives this model.
router=(--type ffn_gate_inp=BF16)
q2=(--quant q2 "${router[@]}")
q2_k=(--quant lossless --type '*=Q2_K' --type ffn_down=Q3_K --type output.weight=Q6_K "${router[@]}")
q4_k_m=(--quant lossless --type '*=Q4_K' --type '[23].ffn_down=Q6_K' --type output.weight=Q6_K
    "${router[@]}")

echo '| Types | --imatrix | --calibrate | Bytes |'
echo '|---|---:|---:|---:|'
row q2 "${q2[@]}"
printf '| q2, from 128 tokens |'
measure "${q2[@]}" --imatrix "$work/few.imatrix"
measure "${q2[@]}" --calibrate "$calibration" --tokens 128
echo ' |'
row Q2_K "${q2_k[@]}"
row Q4_K_M "${q4_k_m[@]}"
row "--fit to Q2_K's size" --fit 4625000
row "--fit to Q4_K_M's size" --fit 7535000
if [[ $mixed ]]; then
    mapfile -t types < <("$rorqual" convert "$mixed" --quant lossless --dry-run |
        awk '$3 == "->" && $2 != "F32" && $2 != "I32" { print "--type\n" $1 "=" $2 }')
    row "$(basename "$mixed")" --quant lossless --type '*=F32' "${types[@]}"
fi
