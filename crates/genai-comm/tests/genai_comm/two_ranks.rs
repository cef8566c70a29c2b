// Two emulated GPUs for the examples in the documentation, which include this file.

use fbgemm_core::{Context, Result};
use fbgemm_genai_comm::{Communicator, PeerBuffer, PeerGroup, UniqueId};
use std::path::Path;

/// Runs `body` for both ranks of a group.
pub fn as_peers(body: fn(&Context, &mut PeerGroup) -> Result<()>) {
    let ranks = contexts().map(|context| (PeerBuffer::new(&context, 1 << 20).unwrap(), context));
    let handles = &ranks.each_ref().map(|(buffer, _)| buffer.handle());
    std::thread::scope(|scope| {
        for (rank, (buffer, context)) in ranks.into_iter().enumerate() {
            scope
                .spawn(move || body(&context, &mut PeerGroup::join(&context, buffer, rank, handles).unwrap()).unwrap());
        }
    });
}

/// Runs `body` for both ranks of a communicator, on the mock of NCCL. The process must have no other thread.
pub fn on_nccl(body: fn(&Context, &mut Communicator) -> Result<()>) {
    let directory = tempfile::tempdir().unwrap();
    let library = directory.path().join("mock.so");
    build_mock(&library);
    // SAFETY: each example is a process, and this is its first call.
    unsafe { std::env::set_var("FBGEMM_RS_NCCL", library) };
    let id = UniqueId::new().unwrap();
    std::thread::scope(|scope| {
        for (rank, context) in contexts().into_iter().enumerate() {
            scope.spawn(move || body(&context, &mut Communicator::join(&context, &id, rank, 2).unwrap()).unwrap());
        }
    });
}

/// Compiles the mock of NCCL.
pub fn build_mock(library: &Path) {
    let source = library.with_extension("cpp");
    std::fs::write(&source, include_str!("mock_nccl.cpp")).unwrap();
    let status = std::process::Command::new("c++").args(["-shared", "-fPIC", "-o"]).args([library, &source]).status();
    assert!(status.unwrap().success());
}

fn contexts() -> [Context; 2] {
    [0, 1].map(|rank| fbgemm_emulator::open_among_several(rank, 32).unwrap().context().unwrap())
}
