//! Two processes that map each other's buffers, and take turns on the GPU.

use crate::failures::assert_failed;
use crate::ranks::{Host, Rank, TIMEOUT};
use crate::sums::{Call, KINDS};
use fbgemm_core::DType;
use fbgemm_genai_comm::{BufferHandle, PeerBuffer, PeerGroup};
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

const ARGUMENT: &str = "--be-the-second-rank";

/// Swaps handles over the pipes, and makes a call of each kind.
fn take_part(host: &Host, number: usize, mut from: impl Read, mut to: impl Write) -> Rank {
    let context = host.context(0);
    let mut bytes = [0; 64];
    let buffer = PeerBuffer::new(&context, 1 << 20).unwrap();
    to.write_all(buffer.handle().as_bytes()).and_then(|()| to.flush()).unwrap();
    from.read_exact(&mut bytes).unwrap();
    let mut handles = [BufferHandle::from_bytes(&bytes).unwrap(); 2];
    handles[number] = buffer.handle();
    let group = PeerGroup::join(&context, buffer, number, &handles).unwrap().with_time_limit(TIMEOUT);
    let mut rank = Rank { context, group };
    for kind in KINDS {
        let call = Call { bias_axes: Some(1), ..Call::plain(kind, DType::BF16, [70, 4098], 2) };
        let mut part = call.part(&rank.context, number);
        part.run(&mut rank).unwrap();
        call.assert_near(&part.result(&rank.context), &call.expected()[number]);
    }
    rank
}

pub fn serve_if_asked() {
    if std::env::args().any(|argument| argument == ARGUMENT) {
        let _rank = take_part(&Host::real(), 1, std::io::stdin(), std::io::stdout());
        // It dies with its buffer still mapped by the other.
        std::process::exit(0);
    }
}

pub fn share_buffers(host: Host) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let mut child = command.arg(ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let Rank { context, group } = take_part(&host, 0, child.stdout.take().unwrap(), child.stdin.take().unwrap());
    assert!(child.wait().unwrap().success());

    let mut rank = Rank { context, group: group.with_time_limit(Duration::from_millis(200)) };
    let mut part = Call::plain(KINDS[0], DType::F32, [4, 4096], 2).part(&rank.context, 0);
    let result = part.run(&mut rank);
    assert_failed(&rank, &part, result, &["rank 0 gave up waiting for rank 1", "200ms"]);
}
