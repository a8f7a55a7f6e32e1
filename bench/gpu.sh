#!/usr/bin/env bash
# Checks the CUDA back end, and measures the figures of docs/performance.md. It needs the build of
# `make test`, and for full-size models a card with 96 GB.
#
#     bench/gpu.sh [PART...]
#
#     kernels     the goldens, also with experts on the host; the drafters; reuse; each operation
#                 against its twin; and models with their values far from the usual range
#     cards       the kernels of Ampere and of Blackwell, as cards of 28 to 128 SMs. On Hopper only
#     ranks       2 and 4 NCCL ranks on one card, and the speed of one rank's share
#     suspend     a run with experts on the host, stopped for $SUSPEND_SECONDS (600)
#     sanitizer   compute-sanitizer's memcheck and racecheck
#     speed       Flash in Q2, and the other weights; also with those cards' kernels
#     v41         V4.1 in Q2: with half its experts, whole, and with 20 GB of tables on a cold disk
#     drafts      the cost of a round with MTP and with DSpark
#     host        experts on the host, as beside a card of 24 GiB
#     home        a file like unsloth's UD-IQ2_XXS, as on an RTX 3090; 91 GB in $SCRATCH
#     reference   the full-width check; needs tools/requirements.txt, and 20 GB in $SCRATCH
#     candidates  the same for V4.1, on 25,088 tokens
#     file        the full-depth check, loading, and `run` beside `bench`; 87 GB in $SCRATCH
#     server      bench/serve.py and bench/agents.py on that file
#     million     a prompt of a million tokens
#
# The default is kernels, cards, sanitizer, speed and drafts. TOKENIZER names a tokenizer.json for the full-size file.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0} # or a large model would take every card
BUILD=${BUILD:-build}
SCRATCH=${SCRATCH:-/dev/shm}
LOGS=${LOGS:-$BUILD/gpu-logs}
RORQUAL=$BUILD/rorqual
FILE=$SCRATCH/flash-q2.gguf
DEEP=$SCRATCH/deep-v41
PYTHON=${PYTHON:-.venv/bin/python}
PYTEST=${PYTEST:-.venv/bin/pytest}
SMALL_SHARED=101376 # the shared memory of every consumer card
TINY_CARD=144M # leaves about half the experts of the sanitizer's model on the host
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

# Builds, in $BUILD/form-N, the compute_N form of the kernels as machine code for Hopper: 80 is what
# Ampere and Ada run, and 90 what Blackwell does. NO_BUILD=1 takes the builds that are there.
build_forms() {
    local form
    for form in 80 90; do
        [ -n "${NO_BUILD:-}" ] || {
            cmake -G Ninja -S . -B "$BUILD/form-$form" -DRORQUAL_CUDA_FORM=$form &&
                ninja -C "$BUILD/form-$form" rorqual test_goldens test_operations test_drafters
        } >"$LOGS/build-$form.log" 2>&1 || { cat "$LOGS/build-$form.log" && exit 1; }
    done
}

# A card that cannot be imitated is refused with a message.
refused_card() {
    local said
    said=$("$RORQUAL" bench --device cuda --processors 9999 2>&1)
    [ $? = 2 ] && grep 'smaller card' <<<"$said"
}

write_deep_v41() {
    mkdir -p "$DEEP"
    PYTHONPATH=tests/e2e:${PYTHONPATH:-} "$PYTHON" -c 'import sys, pathlib, deep_v41
deep_v41.write(*map(pathlib.Path, sys.argv[1:]))' "$DEEP" models/tiny-v41
}

part_kernels() {
    local operations=("$BUILD/tests/test_operations" --device cuda)
    local pytest=("$PYTEST" -s --rorqual="$RORQUAL" --device cuda)
    check goldens "$BUILD/tests/test_goldens" 'cuda*'
    check host-goldens "$BUILD/tests/test_goldens" 'host*'
    check drafters "$BUILD/tests/test_drafters" 'cuda*'
    check host-drafters "$BUILD/tests/test_drafters" 'host*'
    check sharing "$BUILD/tests/test_sharing"
    check v41-norms "$BUILD/tests/test_v41_norms"
    local test setting
    write_deep_v41
    for setting in {cuda,host}_{exact,default}; do
        check "deep-v41-$setting" "$BUILD/tests/test_v41_goldens" "$DEEP" "${setting}_*"
        check "tiny-v41-$setting" "$BUILD/tests/test_v41_goldens" "" "${setting}_*"
    done
    for test in skipping skipping_reuse; do
        check "$test" "$BUILD/tests/test_$test" "$DEEP"
    done
    check speculation "$BUILD/tests/test_speculation"
    check reuse "$BUILD/tests/test_reuse"
    check operations "${operations[@]}"
    for test in flash pro long_caches v41 v41_long_caches block_types same_bits products_in_fp8 draws; do
        check "real-size-$test" "${operations[@]}" --real "test_${test}_at_real_size"
    done
    check refusal refused_card
    check repeats "$BUILD/tests/test_repeats"
    check ranges "${pytest[@]}" tests/e2e/test_ranges.py
    check nan-drafter "${pytest[@]}" tests/e2e/test_speculation.py -k gives_nan
    check v41-files "${pytest[@]}" tests/e2e/test_v41_files.py -k 'importance or perplexity'
    wait
    rm -rf "$DEEP"
}

part_cards() {
    local form processors
    build_forms
    for form in 80 90; do
        local tests=$BUILD/form-$form/tests
        for processors in 28 48 82 128; do
            check "check-$form-$processors" "$BUILD/form-$form/rorqual" check --device cuda -t 2 \
                --processors $processors --shared-memory $SMALL_SHARED
        done
        check "goldens-$form" "$tests/test_goldens" 'cuda_default*' 48 $SMALL_SHARED
        check "host-$form" "$tests/test_goldens" 'host_moving_default_odd*' 48 $SMALL_SHARED
        check "drafters-$form" "$tests/test_drafters" 'cuda_default*'
        check "operations-$form" "$tests/test_operations" --device cuda --processors 28 \
            --shared-memory $SMALL_SHARED
    done
    wait
}

part_ranks() {
    local ranks
    check ranks "$BUILD/tests/test_ranks" --cuda
    check ranks-in-use "$PYTEST" --rorqual="$RORQUAL" --device cuda -k cuda tests/e2e/test_ranks.py
    wait
    for ranks in "" 2 4; do
        measure "One of ${ranks:-1} ranks" synthetic flash:q2 --prefill 32k --decode 128 \
            ${ranks:+--share "$ranks"}
    done
}

# The reply must be that of a run that was left alone.
suspended_run() {
    local model=$SCRATCH/suspended.gguf reply=$LOGS/suspended.txt
    "$RORQUAL" synth tiny:q2 --layers 2 --experts 128 -o "$model" || return
    local run=("$RORQUAL" run -m "$model" --device cuda --gpu-memory "$TINY_CARD" -c 8k --batch 64
        --placement fixed -t 1 --draft none --seed 1 --ignore-eos -n 4000 -p Hello)
    : >"$reply"
    "${run[@]}" >"$reply" &
    local process=$! seconds
    until [ -s "$reply" ]; do kill -0 $process && sleep 0.01 || return; done
    # Several times, so that the GPU is surely caught waiting for the host.
    for seconds in 1 1 1 1 1 1 1 1 "${SUSPEND_SECONDS:-600}"; do
        kill -STOP $process && sleep "$seconds" && kill -CONT $process && sleep 0.005 || return
    done
    wait $process && "${run[@]}" | cmp - "$reply"
}

part_suspend() {
    check suspend suspended_run
    wait
}

# Racecheck is very slow, so the run is short: a prefill past the indexer's first choice, and then
# two steps. Crowds come from `bench`.
part_sanitizer() {
    local tool quant model
    for tool in memcheck racecheck; do
        local sanitized=(compute-sanitizer --error-exitcode 1 --tool "$tool" "$RORQUAL")
        for quant in q2 official mixed; do
            check "$tool-$quant" "${sanitized[@]}" score --device cuda --synthetic "tiny:$quant" \
                -t 1 --ids "$(seq -s, 140)" --decode 2
        done
        check "$tool-v41" "${sanitized[@]}" score --device cuda --synthetic tiny-v41:q2 --layers 4 \
            -t 1 --ids "$(seq -s, 140)" --decode 2
        check "$tool-short-bundles" "${sanitized[@]}" score --device cuda --synthetic tiny:q2 \
            --layers 1 --experts 16 -t 1 --ids "$(seq -s, 140)"
        check "$tool-crowd" "${sanitized[@]}" bench --device cuda --synthetic tiny:q2 --layers 2 \
            -t 1 --depth 33k --streams 9 --prefill 0 --decode 1
        check "$tool-large-crowd" "${sanitized[@]}" bench --device cuda --synthetic tiny:q2 \
            --layers 1 -t 1 --depth 200 --streams 33 --processors 16 --prefill 0 --decode 1
        for model in tiny-v4 tiny-v4-dspark; do
            check "$tool-$model" "${sanitized[@]}" run --device cuda -m models/$model -t 1 -c 256 \
                --draft model --raw -p It -n 3 --ignore-eos
        done
        check "$tool-host" "${sanitized[@]}" bench --device cuda --synthetic tiny:q2 --layers 2 \
            --experts 128 --gpu-memory $TINY_CARD -t 2 --prefill 80 --decode 1
    done
    wait
}

part_speed() {
    measure "Decode" synthetic flash:q2 --depth 2k,8k,32k,128k,512k,1M --prefill 0 --decode 128
    measure "Streams" synthetic flash:q2 --depth 128,8k --streams 8,32,64 --prefill 0 --decode 32
    measure "A 32k prompt" synthetic flash:q2 --prefill 32k --decode 128
    measure "Turns" synthetic flash:q2 --depth 2k,32k,100k --prefill 16,128,512,4k --decode 0
    measure "By stage" synthetic flash:q2 --depth 12k --prefill 8k --profile
    local model form
    for model in flash:{q2,mxfp4,official,agentic-q2,mixed,mixed-iq2} pro:q2 v41:{q2,mixed}; do
        measure "$model, 12 layers" synthetic "$model" --layers 12 --depth 2k --prefill 8k
    done
    measure "The released weights in FP8" synthetic flash:official --fp8 --layers 12 --depth 2k \
        --prefill 8k
    build_forms
    for form in 80 90; do
        local card=("$BUILD/form-$form/rorqual" bench --device cuda --synthetic flash:q2
            --shared-memory "$SMALL_SHARED")
        measure "As compute_$form, decode" "${card[@]}" --depth 2k --prefill 0 --decode 128
        measure "As compute_$form, a 32k prompt" "${card[@]}" --prefill 32k --decode 0
    done
}

part_v41() {
    local half=(v41:q2 --experts 192)
    measure "Half its experts, decode" synthetic "${half[@]}" --depth 8k,1M --prefill 0 --decode 128
    measure "Half its experts, a 32k prompt" synthetic "${half[@]}" --prefill 32k --decode 0
    both "Whole" v41:q2
    measure "Cold tables" synthetic "${half[@]}" --engram-size 20G --cold --prefill 32k --decode 128
}

part_drafts() {
    local drafter
    for drafter in mtp dspark; do
        measure "$drafter" synthetic flash:q2 --draft $drafter --depth 8k --streams 1,32 --prefill 0
    done
}

# both TITLE ARGUMENTS...: decode at 8k, and a 32k prompt.
both() {
    measure "$1, decode" synthetic "${@:2}" --depth 8k --prefill 0 --decode 128
    grep -h 'on the host' "$LOGS/notices.log"
    measure "$1, a 32k prompt" synthetic "${@:2}" --prefill 32k --decode 0
}

# small_card TITLE ARGUMENTS...: turns of every size on 32k, and decode of one stream and of four.
small_card() {
    local card=("${@:2}" --gpu-memory 24G --depth 32k)
    measure "$1, turns" synthetic "${card[@]}" --prefill 8,30,64,70,150,400,1000,32k --decode 0
    grep -h 'on the host' "$LOGS/notices.log"
    measure "$1, decode" synthetic "${card[@]}" --streams 1,4 --prefill 0
}

part_host() {
    small_card "Q2 in 24 GiB" flash:q2
    small_card "The same, not pinned" flash:q2 --no-pin
    small_card "V4.1 with half its experts" v41:q2 --experts 192
    measure "Q2 with skewed routing, as experts move" synthetic flash:q2 --gpu-memory 24G \
        --skewed --depth 8k,8k,8k,8k --prefill 0 --decode 128
}

part_home() {
    local model=$SCRATCH/flash-mixed-iq2.gguf program=$BUILD/form-80/rorqual
    local card=(-m "$model" --gpu-memory 24G --processors 82 --shared-memory "$SMALL_SHARED")
    build_forms
    measure "The file" "$RORQUAL" synth flash:mixed-iq2 -o "$model"
    measure "A reply" "$program" run "${card[@]}" --draft none --ignore-eos -n 256 -p Hello
    tail -1 "$LOGS/notices.log"
    measure "By bench" "$program" bench "${card[@]}" --depth 2k --prefill 8k
    rm -f "$model"
}

part_reference() {
    check full-width tools/check_full_width.py --rorqual "$RORQUAL" --devices cuda cpu \
        --folder "$SCRATCH/full-width" --models flash:official pro:official flash:q2
    wait
    rm -rf "$SCRATCH/full-width"
}

part_candidates() {
    measure "V4.1 at full width" tools/check_full_width.py --rorqual "$RORQUAL" --devices cuda \
        --models v41:official v41:q2 v41:candidates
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
    measure "The cases that llama.cpp is timed on" "$RORQUAL" bench -m "$FILE" --device cuda \
        --depth 2k,8k,32k --prefill 128,4k
    check full-depth tools/check_full_depth.py --rorqual "$RORQUAL" -m "$FILE"
    wait
}

part_server() {
    make_file
    measure "Over HTTP" python3 -u bench/serve.py --rorqual "$RORQUAL" -m "$FILE" --device cuda
    measure "With the page open" python3 -u bench/serve.py --rorqual "$RORQUAL" -m "$FILE" \
        --device cuda --page 5 --depth 256 --decode 128
    measure "Agents" python3 -u bench/agents.py --rorqual "$RORQUAL" -m "$FILE" --device cuda
    measure "An agent in 24 GiB" python3 -u bench/agents.py --rorqual "$RORQUAL" -m "$FILE" \
        --device cuda --gpu-memory 24G --agents 1
}

part_million() {
    measure "A 1M prompt" synthetic flash:q2 --prefill 1M --decode 0
}

[ $# -gt 0 ] || set -- kernels cards sanitizer speed drafts
for part; do
    declare -F "part_$part" >/dev/null || { echo "There is no part '$part'." >&2 && exit 2; }
done
for part; do
    printf '\n== %s (at %d s)\n' "$part" "$SECONDS"
    "part_$part"
done
[ ! -e "$FILE" ] || echo "$FILE is left for the next run."
[ ! -e "$LOGS/failed" ] || { printf '\nFailed (see %s):\n' "$LOGS" && cat "$LOGS/failed" && exit 1; }
