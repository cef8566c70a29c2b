//! The tests of this crate, against plain loops in `f64`.
//!
//! Ranks are emulated GPUs, streams of one real GPU, or processes on it. None of this crosses a link between GPUs.

mod failures;
mod mock;
mod nccl;
mod processes;
mod ranks;
mod sums;
#[expect(dead_code, reason = "the examples in the documentation use the rest")]
mod two_ranks;

use fbgemm_gpu::cuda;
use fbgemm_testkit::Suite;
use ranks::Host;

type Test = (&'static str, fn(Host));

fn main() {
    // SAFETY: no other thread exists yet.
    unsafe {
        // By default streams share 8 queues of the hardware, where a waiting kernel would hold up another rank's.
        std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32");
        std::env::set_var("NCCL_SOCKET_IFNAME", "lo");
        std::env::set_var("NCCL_IB_DISABLE", "1");
    }
    mock::serve_if_asked();
    processes::serve_if_asked();

    let mut suite = Suite::from_arguments();
    let has_cuda = || cuda::devices().is_ok_and(|all| !all.is_empty());
    let bodies: [Test; 7] = [
        ("sums_match_the_reference", sums::match_the_reference),
        ("sums_are_in_rank_order", sums::are_in_rank_order),
        ("calls_follow_each_other", sums::follow_each_other),
        ("a_dead_rank_is_an_error", failures::dead_rank),
        ("different_calls_are_an_error", failures::different_calls),
        ("bad_arguments_leave_the_group_whole", failures::bad_arguments),
        ("bad_handles_are_refused", failures::bad_handles),
    ];
    for (name, body) in bodies {
        suite.given("emulator32", || true, name, move || body(Host::emulated(32)));
        suite.given("emulator64", || true, name, move || body(Host::emulated(64)));
        suite.given("cuda", has_cuda, name, move || body(Host::real()));
    }
    let on_hardware: [Test; 6] = [
        ("large_sums", sums::large),
        ("graphs_replay", sums::graphs_replay),
        ("processes_share_buffers", processes::share_buffers),
        ("nccl_with_one_rank", nccl::one_rank),
        ("nccl_bias", nccl::bias),
        ("nccl_bad_arguments", nccl::bad_arguments),
    ];
    for (name, body) in on_hardware {
        suite.given("cuda", has_cuda, name, move || body(Host::real()));
    }
    suite.once("nccl_ids_pass_through_files", nccl::ids_pass_through_files);
    suite.given("emulator32", || true, "nccl_calls_on_a_mock", mock::run_in_subprocess);
    suite.compiles("genai-comm");
    suite.run()
}
