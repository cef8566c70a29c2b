#!/usr/bin/env bash
# Runs this bundle on a host with an NVIDIA GPU: run [tests] [portable] [memcheck] [racecheck] [python] [bench]. The default is all.
# The two checks need compute-sanitizer, `memcheck` and `python` torch, and `python` pytest. FBGEMM_RS_FULL=1 takes
# every variant.
set -uo pipefail
cd "$(dirname "$0")" || exit
export FBGEMM_RS_REQUIRE=cuda,cuda-general
failed=0

# each WORDS FLAG...: runs the GPU tests of every program behind those words, and prints each outcome as it comes.
# A GPU switches slowly among processes, so there are few of them, with threads. The ranks of one collective wait
# for each other, and another test's kernels must not come between.
each() {
    # shellcheck disable=SC2016
    printf '%s\n' ./test-* | xargs -P 4 -I PROGRAM bash -c '
        [[ $("$0" --list cuda "${@:2}") ]] || exit 0
        [[ $0 == *genai_comm ]] && threads=1 || threads=4
        if log=$($1 "$0" cuda --test-threads $threads "${@:2}" 2>&1); then
            echo "$0:" $(grep "^test result\| SUMMARY: " <<<"$log")
        else
            echo "FAILED $0" && grep -v "[.] ok$" <<<"$log" | tail -n 40 && false
        fi' PROGRAM "$@" || failed=1
}

# These ask for more memory than there is, which the sanitizer counts as an error, start other programs or run NCCL.
left_out=(--skip={impossible_sizes,bad_handles,nccl_,bench_runs,learns_the})

# Racecheck stalls if several threads launch kernels. So each test has its own process, and the collectives and
# `readers_never` are left out. So are large batches, which take minutes and run the same code as small ones, and
# `random_offsets`, whose overlapping segments may write one entry of a tile.
racecheck() {
    local program skip=(--skip={readers_never,millions,large_,do_not_vary,fills_the_gpu,random_offsets_stay})
    # shellcheck disable=SC2016
    for program in ./test-*; do
        [[ $program == *genai_comm ]] || "$program" --list cuda "${left_out[@]}" "${skip[@]}" | sed -n "s|\(.*\): test$|$program \1|p"
    done | xargs -r -P 8 -L 1 bash -c '
        if log=$(compute-sanitizer --error-exitcode 1 --tool racecheck "$0" --exact "$1" 2>&1); then
            echo "$0 $1:" $(grep " SUMMARY: " <<<"$log")
        else
            echo "FAILED $0 $1" && tail -n 40 <<<"$log" && false
        fi' || failed=1
}

./fbgemm doctor
for part in ${@:-tests portable memcheck racecheck python bench}; do
    echo "== $part"
    case $part in
    tests) each env ;;
    portable) each 'env FBGEMM_RS_TARGET=compute_80' ;;
    memcheck)
        FBGEMM_RS_FULL='' each 'compute-sanitizer --error-exitcode 1 --tool memcheck' "${left_out[@]}"
        site=$(mktemp -d)
        python3 -m zipfile -e python/*.whl "$site" &&
            PYTHONPATH=$site:python/tests PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
                --report-api-errors no python3 -m abuse cuda --kinds data sizes --workers 1 || failed=1
        ;;
    racecheck) FBGEMM_RS_FULL='' racecheck ;;
    python)
        site=$(mktemp -d)
        python3 -m zipfile -e python/*.whl "$site" && (cd python && PYTHONPATH=$site python3 -m pytest -ra) || failed=1
        ;;
    bench) ./fbgemm bench device --device cuda && ./fbgemm bench ops --device cuda || failed=1 ;;
    *) echo "unknown part: $part" && failed=1 ;;
    esac
done
exit $failed
