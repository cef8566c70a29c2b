//! Simulated power losses, which drop, tear and reorder whatever has not been synced.
//!
//! This program has its own `fsync` and `fdatasync`, so it sees every sync of the store and of its database. Just before
//! each, it makes images of the directory as a power loss could leave it.

use crate::directories::{Contents, Files, contents, downgrade, write_files};
use fastrand::Rng;
use fbgemm_cache::{Expiry, StoredBags, inspect_store};
use fbgemm_core::Context;
use fbgemm_tbe_common::Plan;
use fbgemm_testkit::{Suite, is_full};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

const SECTOR: usize = 512;
const DIM: usize = 60;

thread_local! {
    static DISK: RefCell<Option<Disk>> = const { RefCell::new(None) };
}

#[unsafe(no_mangle)]
extern "C" fn fsync(descriptor: c_int) -> c_int {
    sync(libc::SYS_fsync, descriptor)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(descriptor: c_int) -> c_int {
    sync(libc::SYS_fdatasync, descriptor)
}

fn sync(call: libc::c_long, descriptor: c_int) -> c_int {
    if DISK.with_borrow_mut(|disk| disk.as_mut().map(|disk| disk.sync(descriptor))).is_some() {
        return 0;
    }
    // SAFETY: both calls take only a descriptor.
    unsafe { libc::syscall(call, descriptor) as c_int }
}

/// What is durable of one directory.
struct Disk {
    folder: PathBuf,
    /// The inode of each name at the directory's last sync.
    names: BTreeMap<String, u64>,
    /// Each inode's bytes at its last sync. It is kept open, so that no other file gets its number.
    inodes: BTreeMap<u64, (File, Vec<u8>)>,
    rng: Rng,
    images: Vec<Files>,
}

fn whole(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

impl Disk {
    /// All that the directory has now is durable.
    fn new(folder: &Path) -> Self {
        let rng = Rng::with_seed(4);
        let mut disk = Self { folder: folder.into(), names: [].into(), inodes: [].into(), rng, images: vec![] };
        disk.names = disk.list();
        disk.inodes.values_mut().for_each(|(file, synced)| *synced = whole(file));
        disk
    }

    fn list(&mut self) -> BTreeMap<String, u64> {
        let mut names = BTreeMap::new();
        for entry in fs::read_dir(&self.folder).unwrap().map(Result::unwrap) {
            let file = File::open(entry.path()).unwrap();
            let inode = file.metadata().unwrap().ino();
            self.inodes.entry(inode).or_insert((file, Vec::new()));
            names.insert(entry.file_name().into_string().unwrap(), inode);
        }
        names
    }

    fn sync(&mut self, descriptor: c_int) {
        let inode = fs::metadata(format!("/proc/self/fd/{descriptor}")).unwrap().ino();
        if inode == self.folder.metadata().unwrap().ino() {
            self.lose_power();
            self.names = self.list();
        } else if self.list().values().any(|&own| own == inode) {
            self.lose_power();
            let (file, synced) = self.inodes.get_mut(&inode).unwrap();
            *synced = whole(file);
        }
    }

    /// Nothing that was not synced survives; all of it does, as after a kill; or some.
    fn lose_power(&mut self) {
        let chances = [0.0, 1.0].into_iter().chain(std::iter::repeat_n(0.5, if is_full() { 12 } else { 1 }));
        for chance in chances {
            let image = self.image(chance);
            self.images.push(image);
        }
    }

    /// Each change survives with this chance. A rename is atomic.
    fn image(&mut self, chance: f64) -> Files {
        let now = self.list();
        let rng = &mut self.rng;
        let settled: BTreeSet<_> = self.inodes.keys().filter(|_| rng.f64() < chance).collect();
        // A name that another file has taken goes only when that one comes.
        let is_taken = |name: &String, inode| now.get(name).is_some_and(|other| other != inode);
        let old = self.names.iter().filter(|&(name, inode)| !settled.contains(inode) || is_taken(name, inode));
        let new = now.iter().filter(|(_, inode)| settled.contains(inode));
        let survivors = |inode: &u64| {
            let (file, synced) = &self.inodes[inode];
            let written = whole(file);
            let mut bytes = synced.clone();
            bytes.resize(if rng.f64() < chance { written.len() } else { synced.len() }, 0);
            for (sector, new) in bytes.chunks_mut(SECTOR).zip(written.chunks(SECTOR)) {
                if rng.f64() < chance {
                    let len = sector.len().min(new.len());
                    sector[..len].copy_from_slice(&new[..len]);
                }
            }
            bytes
        };
        let names: BTreeMap<_, _> = old.chain(new).collect();
        names.keys().map(|&name| name.clone()).zip(names.values().copied().map(survivors)).collect()
    }
}

fn open(folder: &Path) -> StoredBags {
    let builder = StoredBags::builder(Plan::builder().table(0, DIM).build().unwrap()).growing();
    builder.memory(40_000).open(&Context::cpu().with_threads(1).unwrap(), folder).unwrap()
}

/// Every power loss since the last call must have left one of `during`, and one now must leave `after`.
fn check(during: &[&Contents], after: &Contents) {
    let take_images = || DISK.with_borrow_mut(|disk| std::mem::take(&mut disk.as_mut().unwrap().images));
    let earlier = take_images();
    DISK.with_borrow_mut(|disk| disk.as_mut().unwrap().lose_power());
    let folder = tempfile::tempdir().unwrap();
    for (images, allowed) in [(earlier, during), (take_images(), &[after])] {
        for image in images {
            write_files(folder.path(), &image);
            let found = contents(&mut open(folder.path())).unwrap();
            assert!(allowed.contains(&&found), "{} rows in {:?}", found.0.len(), image.keys());
            assert_eq!(inspect_store(&folder).unwrap().tables[0].row_count, found.0.len() as u64);
        }
    }
}

fn write(bags: &mut StoredBags, rng: &mut Rng) {
    let ids: Vec<_> = (0..rng.usize(1..300)).map(|_| rng.i64(0..400)).collect();
    let values: Vec<_> = (0..ids.len() * DIM).map(|_| rng.f32()).collect();
    bags.write(0, None, &ids, &values).unwrap();
}

fn during_training() {
    let folder = tempfile::tempdir().unwrap();
    DISK.set(Some(Disk::new(folder.path())));
    let mut rng = Rng::with_seed(5);
    let mut bags = open(folder.path());
    let mut saved = Contents::default();
    for round in 0..if is_full() { 40 } else { 12 } {
        bags.set_time(round);
        (0..rng.usize(1..6)).for_each(|_| write(&mut bags, &mut rng));
        if round % 4 == 1 {
            bags.evict(0, Expiry::new().with_max_age(0)).unwrap();
        }
        if round % 5 == 3 {
            drop(bags);
            bags = open(folder.path());
        }
        check(&[&saved], &saved);
        bags.checkpoint(&round.to_le_bytes()).unwrap();
        let next = contents(&mut bags).unwrap();
        check(&[&saved, &next], &next);
        saved = next;
    }
    DISK.set(None);
}

fn during_migration() {
    let folder = tempfile::tempdir().unwrap();
    let mut rng = Rng::with_seed(6);
    let mut bags = open(folder.path());
    (0..10).for_each(|_| write(&mut bags, &mut rng));
    bags.checkpoint(b"position").unwrap();
    let expected = contents(&mut bags).unwrap();
    drop(bags);
    downgrade(folder.path(), &expected);

    DISK.set(Some(Disk::new(folder.path())));
    drop(open(folder.path()));
    let images = DISK.with_borrow(|disk| disk.as_ref().unwrap().images.clone());
    check(&[&expected], &expected);
    // The power fails again while each step of the first attempt is being recovered from.
    let steps: BTreeMap<_, _> = images.iter().map(|image| (image.keys().collect::<Vec<_>>(), image)).collect();
    assert!(steps.len() >= 5);
    for image in steps.into_values() {
        write_files(folder.path(), image);
        DISK.set(Some(Disk::new(folder.path())));
        drop(open(folder.path()));
        check(&[&expected], &expected);
    }
    DISK.set(None);
}

pub fn add(suite: &mut Suite) {
    suite.once("power_losses_lose_no_checkpoint", during_training);
    suite.once("power_losses_and_kills_do_not_spoil_a_migration", during_migration);
}
