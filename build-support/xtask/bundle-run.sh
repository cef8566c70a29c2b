#!/usr/bin/env bash
# Runs this bundle on a host with an NVIDIA GPU: run [tests] [sanitize] [python] [bench]. The default is all four.
# `sanitize` needs compute-sanitizer and torch, and `python` needs torch and pytest. FBGEMM_RS_FULL=1 takes every variant.
set -uo pipefail
cd "$(dirname "$0")" || exit
export FBGEMM_RS_REQUIRE=cuda,cuda-general
jobs=$(nproc)
failed=0

# Prints a program and a test's name for each GPU test that does not match the pattern.
list() {
    for program in ./test-*; do
        "$program" --list --format terse cuda | sed -n "s|^\(cuda\(-general\)\?::.*\): test$|$program \1|p"
    done | grep -Ev "$1"
}

# Runs the listed tests, each in a process of its own behind the given words, and counts the outcomes.
each() {
    # shellcheck disable=SC2016
    xargs -P "$jobs" -L 1 bash -c 'log=$($0 "$1" --exact "$2" 2>&1) && echo passed || { echo "FAILED $1 $2"; tail -n 25 <<<"$log"; }' "$*" |
        awk '$0 == "passed" { passed++; next } /^FAILED / { failed++ } { print }
             END { printf "%d passed, %d failed\n", passed, failed; exit failed || !passed }' || failed=1
}

./fbgemm doctor
for part in ${@:-tests sanitize python bench}; do
    echo "== $part"
    case $part in
    tests) list '^$' | each env ;;
    sanitize)
        # These ask for more memory than there is, which the sanitizer counts as an error, start other programs or run NCCL.
        left_out='impossible_sizes|bad_handles|nccl_|test-cli'
        list "$left_out" | FBGEMM_RS_FULL='' each compute-sanitizer --error-exitcode 1 --tool memcheck
        # Under racecheck a large batch takes minutes, and runs the same code as a small one.
        list "$left_out|millions|large_batches|large_sums|do_not_vary|fills_the_gpu" |
            FBGEMM_RS_FULL='' each compute-sanitizer --error-exitcode 1 --tool racecheck
        site=$(mktemp -d)
        python3 -m zipfile -e python/*.whl "$site" &&
            PYTHONPATH=$site:python/tests PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
                --report-api-errors no python3 -m abuse cuda --kinds data sizes --workers 1 || failed=1
        ;;
    python)
        site=$(mktemp -d)
        python3 -m zipfile -e python/*.whl "$site" && (cd python && PYTHONPATH=$site python3 -m pytest -ra) || failed=1
        ;;
    bench) ./fbgemm bench device --device cuda && ./fbgemm bench ops --device cuda || failed=1 ;;
    *) echo "unknown part: $part" && failed=1 ;;
    esac
done
exit $failed
