use foldhash::HashMap;
use parking_lot::Mutex;
use tower_leeway_core::Key;

/// The latest this many ids are remembered, and at most twice as many.
const GENERATION: usize = 50_000;

/// The size of each conversation that a server keeps, which a later call is charged for
/// without sending it.
#[derive(Debug, Default)]
pub(crate) struct History(Mutex<[HashMap<Key, u64>; 2]>);

impl History {
    pub(crate) fn tokens(&self, id: Key) -> Option<u64> {
        self.0.lock().iter().find_map(|generation| generation.get(&id).copied())
    }

    pub(crate) fn remember(&self, id: Key, tokens: u64) {
        let [newer, older] = &mut *self.0.lock();
        if newer.len() >= GENERATION {
            std::mem::swap(newer, older);
            newer.clear();
        }
        newer.insert(id, tokens);
    }
}
