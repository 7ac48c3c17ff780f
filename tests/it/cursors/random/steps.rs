//! What a seed does. The steps are drawn before the run, so any of them can be left out.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Plain,
    Partitioned,
    WithChildren,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    /// Whether it has only steps at which no cursor may stop.
    pub is_ordinary: bool,
    pub shape: Shape,
    /// With more than 1, each connection draws ids in blocks, so they do not rise.
    pub id_cache: u32,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Insert(u32),
    RollBack(u32),
    /// Inserts in a transaction that stays open.
    Begin {
        in_savepoint: bool,
    },
    /// Ends the oldest or the newest open transaction.
    End {
        oldest: bool,
        commits: bool,
    },
    /// Updates a column that no cursor looks at, in every third row. Partitioned rows move.
    Update(u32),
    /// The app deletes every seventh row, delivered or not.
    Delete(u32),
    UseTransactionIds(u32),
    /// Rewrites the table, by changing the type of a column that no cursor looks at.
    Rewrite,
    AddEmptyPart,
    DetachPart,
    Suspend(&'static str),
    /// The handlers fail after this many more batches.
    FailAfter(i64),
    Restart,
    Reshard {
        by: &'static str,
        of: u32,
    },
    DeclareAnother {
        from_present: bool,
    },
    /// Dumps the database, and restores it into the other cluster or the same one.
    Restore {
        elsewhere: bool,
    },
    /// Asks `passed`, and keeps the answer for the next `Prune`.
    Ask,
    Prune {
        by_condition: bool,
    },
    /// Lets every cursor run, and checks what they have delivered.
    Settle,

    /// Fills a table outside, whose rows draw their ids and transaction ids now.
    Stage(u32),
    /// Moves the rows of a table outside into the followed one, with their transaction ids.
    Import {
        new_ids: bool,
        stays_open: bool,
    },
    /// Makes a table outside a partition or a child.
    Attach {
        in_savepoint: bool,
        stays_open: bool,
    },
    /// Copies every fifth row under a new id, with its transaction id.
    Copy(u32),
    /// Inserts a row whose transaction id is this far from the present one.
    InsertWithXid(i64),
    /// Changes the shards' column between `text` and `uuid`, which spells its values otherwise.
    ChangeShardType,
    /// Gives the rows of one account to another, or to none.
    ChangeAccount {
        from: u32,
        to: Option<u32>,
    },
    ChangeFilter(Option<&'static str>),
    /// Renames the table away, and puts an empty one or a copy in its place.
    Swap {
        copies: bool,
    },
}

pub const TENANTS: [&str; 3] = ["a", "b", "c"];
pub const ACCOUNTS: u32 = 6;

/// So many rows that a filtered cursor or a shard cannot list the gaps between its own.
const MANY: u32 = 400;

const STEPS: usize = 30;

impl Plan {
    pub fn new(seed: u64, is_ordinary: bool) -> Self {
        let rng = &mut StdRng::seed_from_u64(seed * 2 + u64::from(is_ordinary));
        let shape = [Shape::Plain, Shape::Partitioned, Shape::WithChildren][seed as usize % 3];
        let id_cache = if rng.random_ratio(1, 4) { 5 } else { 1 };
        let mut steps = vec![Step::Insert(if rng.random_ratio(1, 3) { MANY } else { 8 })];
        if !is_ordinary {
            steps.extend([Step::Stage(4), Step::Insert(4), Step::Settle]);
        }
        while steps.len() < STEPS {
            match if is_ordinary || rng.random_ratio(2, 3) { ordinary(rng) } else { unusual(rng) } {
                // Where ids do not rise, a cursor may stop after a restore.
                Step::Restore { .. } if is_ordinary && id_cache > 1 => {}
                // After a restore, nothing says which table used to have the name.
                step @ Step::Restore { .. } if steps.contains(&Step::Swap { copies: false }) => {
                    steps.extend([Step::Settle, step]);
                }
                step => steps.push(step),
            }
        }
        Self { seed, is_ordinary, shape, id_cache, steps }
    }

    pub fn has_many_rows(&self) -> bool {
        self.steps.contains(&Step::Insert(MANY))
    }
}

fn pick<T: Copy, const N: usize>(rng: &mut StdRng, from: [T; N]) -> T {
    from[rng.random_range(0..N)]
}

fn ordinary(rng: &mut StdRng) -> Step {
    match rng.random_range(0..60) {
        0..10 => Step::Insert(rng.random_range(1..12)),
        10..12 => Step::RollBack(rng.random_range(1..4)),
        12..18 => Step::Begin { in_savepoint: rng.random() },
        18..23 => Step::End { oldest: rng.random(), commits: rng.random_ratio(4, 5) },
        23..26 => Step::Update(rng.random_range(0..3)),
        26 => Step::Delete(rng.random_range(0..7)),
        27..29 => Step::UseTransactionIds(pick(rng, [40, 1500])),
        29 => Step::Rewrite,
        30..32 => Step::AddEmptyPart,
        32..34 => Step::DetachPart,
        34..37 => Step::Suspend(pick(rng, ["all", "filtered", "shard/0", "shard/1"])),
        37..39 => Step::FailAfter(rng.random_range(0..6)),
        39..41 => Step::Restart,
        41..44 => Step::Reshard {
            by: pick(rng, ["account", "account", "tenant"]),
            of: rng.random_range(1..4),
        },
        44 => Step::DeclareAnother { from_present: rng.random() },
        45 => Step::Restore { elsewhere: rng.random_ratio(3, 4) },
        46..48 => Step::Ask,
        48..54 => Step::Prune { by_condition: rng.random() },
        _ => Step::Settle,
    }
}

fn unusual(rng: &mut StdRng) -> Step {
    match rng.random_range(0..17) {
        0..3 => Step::Stage(rng.random_range(1..6)),
        3..6 => {
            Step::Import { new_ids: rng.random_ratio(1, 3), stays_open: rng.random_ratio(1, 4) }
        }
        6..8 => Step::Attach { in_savepoint: rng.random(), stays_open: rng.random() },
        8 => Step::Copy(rng.random_range(0..5)),
        9..11 => Step::InsertWithXid(pick(rng, [-500, -5, 30, 1000, 4_000_000_000])),
        11 => Step::ChangeShardType,
        12 => Step::ChangeAccount {
            from: rng.random_range(0..ACCOUNTS),
            to: rng.random::<bool>().then(|| rng.random_range(0..ACCOUNTS)),
        },
        13..15 => Step::ChangeFilter(pick(rng, [Some("a"), Some("b"), Some("nobody"), None])),
        _ => Step::Swap { copies: rng.random() },
    }
}
