//! The database, whose commit is a checkpoint: the caller's state, the list of the rows' files, and the log's tail.
//!
//! It trusts the pages that it reads, so opening verifies the checksums of all of them.

use super::directory::{DESCRIPTION, damage};
use super::overlay::Overlay;
use super::rows::{Manifest, Rows};
use redb::{Builder, Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;

const STATE: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("state");
const CACHE_BYTES: usize = 1 << 20;
/// The names of the store's own state.
pub(super) const MANIFEST: &str = "manifest";
const TAIL: &str = "tail";
/// A copy of the description, which has no checksum in its own file.
const CONTENTS: &str = "contents";

/// What a checkpoint holds, by name.
pub(super) type State = BTreeMap<String, Vec<u8>>;

pub(super) fn builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    builder
}

/// Opens a database without changing its file, even if it must be repaired after a crash.
pub(super) fn open_untouched(path: &Path) -> Result<Database, redb::Error> {
    Ok(builder().create_with_backend(Overlay::open(path)?)?)
}

/// What the last checkpoint stored under this name.
pub(super) fn state(database: &Database, name: &str) -> Result<Option<Vec<u8>>, redb::Error> {
    Ok(database.begin_read()?.open_table(STATE)?.get(name)?.map(|value| value.value().to_vec()))
}

/// Version 1 has no state before its first checkpoint.
pub(super) fn whole_state(database: &Database) -> Result<State, redb::Error> {
    let table = match database.begin_read()?.open_table(STATE) {
        Err(TableError::TableDoesNotExist(_)) => return Ok(State::new()),
        table => table?,
    };
    let mut state = State::new();
    for entry in table.iter()? {
        let (name, value) = entry?;
        state.insert(name.value().to_owned(), value.value().to_vec());
    }
    Ok(state)
}

/// The rows of the last checkpoint.
pub(super) fn open_rows(
    directory: &Path,
    database: &Database,
    contents: &Value,
    memory: usize,
) -> Result<Rows, redb::Error> {
    let own = |name: &str| -> Result<Vec<u8>, redb::Error> {
        Ok(state(database, name)?.ok_or_else(|| damage(format_args!("its checkpoint has no {name}")))?)
    };
    let manifest: Manifest = serde_json::from_slice(&own(MANIFEST)?).map_err(damage)?;
    if serde_json::from_slice::<Value>(&own(CONTENTS)?).map_err(damage)? != *contents {
        return Err(damage(format_args!("its {DESCRIPTION} is not the one that it was made with")).into());
    }
    Ok(Rows::open(directory, manifest, own(TAIL)?, memory)?)
}

/// Makes the rows durable, and then the commit that points to them.
pub(super) fn commit(
    database: &Database,
    contents: &Value,
    rows: &mut Rows,
    state: &[(&str, &[u8])],
) -> Result<(), redb::Error> {
    let (manifest, tail) = rows.sync()?;
    let manifest = json!(manifest).to_string();
    let contents = contents.to_string();
    let own = [(MANIFEST, manifest.as_bytes()), (TAIL, tail), (CONTENTS, contents.as_bytes())];
    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(STATE)?;
    for (name, value) in state.iter().chain(&own) {
        table.insert(name, value)?;
    }
    drop(table);
    transaction.commit()?;
    // The database keeps two commits, and takes the older if the newer is damaged. After an empty one both are this
    // checkpoint, so damage cannot bring back the one before.
    Ok(database.begin_write()?.commit()?)
}
