//! Order between streams.

use crate::driver::{EventHandle, outside_capture};
use crate::{Runtime, Stream, lock};
use fbgemm_core::Result;
use fbgemm_core::internal::backend::StreamHandle;

/// The work that a stream had at some moment.
pub struct Event {
    runtime: &'static Runtime,
    handle: StreamHandle,
    event: EventHandle,
}

impl Drop for Event {
    fn drop(&mut self) {
        lock(&self.runtime.spare_events).push(self.event);
    }
}

impl Stream<'_> {
    /// Whether launches go into a graph instead of running.
    pub fn is_capturing(&self) -> bool {
        self.driver().is_capturing(self.handle)
    }

    /// The work so far. A graph has no marks: whoever replays it orders it against other streams.
    pub fn record_event(&self) -> Result<Option<Event>> {
        if self.is_capturing() {
            return Ok(None);
        }
        let runtime = self.gpu.runtime;
        let driver = self.driver();
        let spare = lock(&runtime.spare_events).pop();
        let event = spare.map_or_else(|| outside_capture(driver, || driver.create_event()), Ok)?;
        let mark = Event { runtime, handle: self.handle, event };
        driver.record(event, self.handle).map(|()| Some(mark))
    }

    /// Makes later work on this stream wait for the mark.
    pub fn wait_for(&self, mark: &Option<Event>) -> Result<()> {
        match mark {
            Some(mark) if mark.handle != self.handle && !self.is_capturing() => {
                self.driver().wait(self.handle, mark.event)
            }
            _ => Ok(()),
        }
    }
}
