//! Order between streams.

use crate::driver::{Event, outside_capture};
use crate::{Queue, Runtime, lock};
use fbgemm_core::Result;
use fbgemm_core::internal::backend::Stream;

/// The work that a stream had at some moment.
pub struct Mark {
    runtime: &'static Runtime,
    stream: Stream,
    event: Event,
}

impl Drop for Mark {
    fn drop(&mut self) {
        lock(&self.runtime.spare_events).push(self.event);
    }
}

impl Queue<'_> {
    /// Whether launches go into a graph instead of running.
    pub fn is_capturing(&self) -> bool {
        self.driver().is_capturing(self.stream)
    }

    /// The work so far. A graph has no marks: whoever replays it orders it against other streams.
    pub fn mark(&self) -> Result<Option<Mark>> {
        if self.is_capturing() {
            return Ok(None);
        }
        let (runtime, driver) = (self.gpu.runtime, self.driver());
        let spare = lock(&runtime.spare_events).pop();
        let event = spare.map_or_else(|| outside_capture(driver, || driver.create_event()), Ok)?;
        let mark = Mark { runtime, stream: self.stream, event };
        driver.record(event, self.stream).map(|()| Some(mark))
    }

    /// Makes later work on this queue wait for the mark.
    pub fn wait_for(&self, mark: &Option<Mark>) -> Result<()> {
        match mark {
            Some(mark) if mark.stream != self.stream && !self.is_capturing() => {
                self.driver().wait(self.stream, mark.event)
            }
            _ => Ok(()),
        }
    }
}
