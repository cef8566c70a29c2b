//! Verifying a whole directory of any version, without changing it.

use super::database::{self, State};
use super::directory::{self, Description, Lock, VERSION, guarded};
use super::migrate::Version1;
use fbgemm_core::Result;
use serde_json::Value;
use std::path::Path;

/// What a directory's last checkpoint holds.
pub(crate) struct Survey {
    pub version: u64,
    /// The description that it was made with.
    pub contents: Value,
    pub state: State,
    pub row_counts: Vec<u64>,
    /// The size of its files.
    pub bytes: u64,
}

/// `count_tables` gets the description, and says how many tables it has.
pub(crate) fn survey(directory: &Path, count_tables: impl FnOnce(&Value) -> Result<usize>) -> Result<Survey> {
    directory.read_dir().map_err(|error| directory::cannot_open(directory, error))?;
    let _lock = Lock::for_reading(directory)?;
    let description = Description::read(directory)?;
    let path = description.database(directory)?;
    let Description { version, contents } = description;
    let tables = count_tables(&contents)?;
    guarded(directory, || {
        let (state, row_counts) = match path {
            None => (State::new(), vec![0; tables]),
            Some(path) if version < VERSION => {
                let old = Version1::open(&path)?;
                let row_counts = (0..tables).map(|table| old.row_count(table)).collect::<Result<_, _>>()?;
                (old.state, row_counts)
            }
            Some(path) => {
                let database = database::open_untouched(&path)?;
                let row_counts = database::open_rows(directory, &database, &contents, 0)?.verify()?;
                (database::whole_state(&database)?, row_counts)
            }
        };
        Ok(Survey { version, contents, state, row_counts, bytes: directory::bytes(directory)? })
    })
}
