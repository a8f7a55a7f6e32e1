#!/usr/bin/env bash
# Checks the CUDA back end, and measures the figures of docs/performance.md. It needs the build of
# `make test`, and for full-size models a card with 96 GB.
#
#     bench/gpu.sh [PART...]
#
#     kernels     the goldens, reuse, and each operation against its twin; also as a small card
#     sanitizer   compute-sanitizer's memcheck and racecheck
#     speed       Flash in Q2, and the other weights; also as a small card
#     reference   the full-width check; needs tools/requirements.txt, and 20 GB in $SCRATCH
#     file        the full-depth check, loading, and `run` beside `bench`; 87 GB in $SCRATCH
#     server      bench/serve.py on that file
#     million     a prompt of a million tokens
#
# The default is the first three. TOKENIZER names a tokenizer.json for the full-size file.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

BUILD=${BUILD:-build}
SCRATCH=${SCRATCH:-/dev/shm}
LOGS=${LOGS:-$BUILD/gpu-logs}
RORQUAL=$BUILD/rorqual
FILE=$SCRATCH/flash-q2.gguf
# What a consumer card has: no instructions past compute_80, and this much shared memory.
AS_PTX=(env CUDA_FORCE_PTX_JIT=1)
SMALL_SHARED=101376
mkdir -p "$LOGS"
rm -f "$LOGS/failed"

# check NAME COMMAND...: runs in the background, and logs to a file. `wait` joins them.
check() {
    local name=$1 began=$SECONDS verdict=passed
    shift
    {
        "$@" >"$LOGS/$name.log" 2>&1 || verdict=FAILED
        [ $verdict = passed ] || echo "$name" >>"$LOGS/failed"
        echo "$name: $verdict in $((SECONDS - began)) s"
    } &
}

# measure TITLE COMMAND...: runs alone.
measure() {
    printf '\n%s\n' "$1"
    "${@:2}" 2>"$LOGS/notices.log" || { cat "$LOGS/notices.log" && echo "$1" >>"$LOGS/failed"; }
}

synthetic() { "$RORQUAL" bench --device cuda --synthetic "$@"; }

small_card() {
    local operations=("${AS_PTX[@]}" "$BUILD/tests/test_operations" --device cuda)
    "${AS_PTX[@]}" "$BUILD/tests/test_goldens" '*cuda_default*' 48 $SMALL_SHARED &&
        "${operations[@]}" --processors 82 --shared-memory $SMALL_SHARED &&
        "${operations[@]}" --processors 48 --shared-memory $SMALL_SHARED --real '*flash*'
}

part_kernels() {
    local operations=("$BUILD/tests/test_operations" --device cuda)
    check goldens "$BUILD/tests/test_goldens" '*cuda*'
    check reuse "$BUILD/tests/test_reuse"
    check operations "${operations[@]}"
    check real-size "${operations[@]}" --real '*at_real_size'
    check small-card small_card
    wait
}

# Racecheck is very slow, so the run is short: a prefill past the indexer's first choice, and then
# two steps. Crowds come from `bench`.
part_sanitizer() {
    local tool quant
    for tool in memcheck racecheck; do
        local sanitized=(compute-sanitizer --error-exitcode 1 --tool "$tool" "$RORQUAL")
        for quant in q2 official mixed; do
            check "$tool-$quant" "${sanitized[@]}" score --device cuda --synthetic "tiny:$quant" \
                -t 1 --ids "$(seq -s, 140)" --decode 2
        done
        check "$tool-short-bundles" "${sanitized[@]}" score --device cuda --synthetic tiny:q2 \
            --layers 1 --experts 16 -t 1 --ids "$(seq -s, 140)"
        check "$tool-crowd" "${sanitized[@]}" bench --device cuda --synthetic tiny:q2 --layers 2 \
            -t 1 --depth 33k --streams 9 --prefill 0 --decode 1
    done
    wait
}

part_speed() {
    measure "Decode" synthetic flash:q2 --depth 2k,8k,32k,128k,512k,1M --prefill 0 --decode 128
    measure "32 streams" synthetic flash:q2 --depth 8k --streams 32 --prefill 0 --decode 32
    measure "A 32k prompt" synthetic flash:q2 --prefill 32k --decode 0
    measure "512 tokens on 100k" synthetic flash:q2 --depth 100k --prefill 512 --decode 0
    measure "By stage" synthetic flash:q2 --depth 12k --prefill 8k --profile
    local model
    for model in flash:{q2,mxfp4,official,agentic-q2,mixed} pro:q2; do
        measure "$model, 12 layers" synthetic "$model" --layers 12 --depth 2k --prefill 8k
    done
    local small=("${AS_PTX[@]}" "$RORQUAL" bench --device cuda --synthetic flash:q2
        --shared-memory "$SMALL_SHARED")
    measure "As compute_80, decode" "${small[@]}" --depth 2k --prefill 0 --decode 128
    measure "As compute_80, a 32k prompt" "${small[@]}" --prefill 32k --decode 0
}

part_reference() {
    check full-width tools/check_full_width.py --rorqual "$RORQUAL" --devices cuda cpu \
        --folder "$SCRATCH/full-width"
    wait
    rm -rf "$SCRATCH/full-width"
}

make_file() {
    [ -e "$FILE" ] || "$RORQUAL" synth flash:q2 ${TOKENIZER:+--tokenizer "$TOKENIZER"} -o "$FILE"
}

timed_run() {
    local TIMEFORMAT="-n $1: %R s by the wall clock"
    { time "$RORQUAL" run -m "$FILE" --device cuda --draft none --ignore-eos -p Hello -n "$1" \
        2>&1 >/dev/null | tail -1; } 2>&1
}

part_file() {
    make_file
    measure "From start to first token" timed_run 1
    measure "A long reply" timed_run 2001
    measure "The same by bench" "$RORQUAL" bench -m "$FILE" --device cuda --depth 1k --prefill 0
    check full-depth tools/check_full_depth.py --rorqual "$RORQUAL" -m "$FILE"
    wait
}

part_server() {
    make_file
    measure "Over HTTP" python3 -u bench/serve.py --rorqual "$RORQUAL" -m "$FILE" --device cuda
}

part_million() {
    measure "A 1M prompt" synthetic flash:q2 --prefill 1M --decode 0
}

[ $# -gt 0 ] || set -- kernels sanitizer speed
for part; do
    declare -F "part_$part" >/dev/null || { echo "There is no part '$part'." >&2 && exit 2; }
done
for part; do
    printf '\n== %s (at %d s)\n' "$part" "$SECONDS"
    "part_$part"
done
[ ! -e "$FILE" ] || echo "$FILE is left for the next run."
[ ! -e "$LOGS/failed" ] || { printf '\nFailed (see %s):\n' "$LOGS" && cat "$LOGS/failed" && exit 1; }
