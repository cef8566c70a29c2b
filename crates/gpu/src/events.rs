//! Order between streams.

use crate::driver::{EventHandle, outside_capture};
use crate::{Runtime, Stream, lock};
use fbgemm_core::Result;
use fbgemm_core::internal::backend::StreamHandle;

/// The work that a stream had at some moment.
pub struct Event {
    runtime: &'static Runtime,
    stream: StreamHandle,
    handle: EventHandle,
}

impl Drop for Event {
    fn drop(&mut self) {
        lock(&self.runtime.spare_events).push(self.handle);
    }
}

impl Stream<'_> {
    /// Whether launches go into a graph instead of running.
    pub fn is_capturing(&self) -> bool {
        self.driver().is_capturing(self.handle)
    }

    /// The work so far. A graph has no events: whoever replays it orders it against other streams.
    pub fn record_event(&self) -> Result<Option<Event>> {
        if self.is_capturing() {
            return Ok(None);
        }
        let runtime = self.gpu.runtime;
        let driver = self.driver();
        let spare = lock(&runtime.spare_events).pop();
        let handle = spare.map_or_else(|| outside_capture(driver, || driver.create_event()), Ok)?;
        let event = Event { runtime, stream: self.handle, handle };
        driver.record(handle, self.handle)?;
        Ok(Some(event))
    }

    /// Makes later work on this stream wait for the event.
    pub fn wait_for(&self, event: &Option<Event>) -> Result<()> {
        match event {
            Some(event) if event.stream != self.handle && !self.is_capturing() => {
                self.driver().wait(self.handle, event.handle)
            }
            _ => Ok(()),
        }
    }
}
