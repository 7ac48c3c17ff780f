//! The messages that create rows.

use std::time::Duration;

use actix::Message;
use serde::Serialize;

use super::RowMessage;
use crate::Error;
use crate::model::{Labels, Target};
use crate::store::command::{Command, Declaration};

/// Creates a row, or sets the fields that it names on the row that exists.
///
/// It never undoes a suspension, and writes nothing if nothing differs, so every replica can send
/// it at every start. A [retired](super::Retire) row comes back as it was, apart from the named fields.
#[derive(Clone)]
#[must_use]
pub struct Declare(Declaration);

impl Declare {
    /// Declares the row of this kind and key.
    pub fn new(kind: impl Into<String>, key: impl Into<String>) -> Self {
        Self(Declaration {
            kind: kind.into(),
            key: key.into(),
            scope: None,
            poll_rate: None,
            target: None,
            requires: None,
            weight: None,
            config: Ok(None),
            if_absent: false,
        })
    }

    /// Declares many rows in one transaction.
    pub fn many(rows: impl IntoIterator<Item = Declare>) -> DeclareMany {
        DeclareMany { rows: rows.into_iter().collect(), exactly: None }
    }

    /// Declares these rows and [retires](super::Retire) every other row of `kind`, in any scope, in one transaction.
    pub fn exactly(
        kind: impl Into<String>,
        rows: impl IntoIterator<Item = Declare>,
    ) -> DeclareMany {
        DeclareMany { exactly: Some(kind.into()), ..Self::many(rows) }
    }

    /// Sets the scope, a path such as `eu/orders`. A new row is in the root scope by default.
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.0.scope = Some(scope.into());
        self
    }

    /// Sets the time between two ticks, from 1 ms to 366 days. A new row has 1 s by default.
    ///
    /// The row ticks whether or not the last pass found work. Passes never overlap, and ticks that a long pass missed
    /// are skipped. After a change, the next tick comes one new period after the last, or at once if that time has
    /// passed.
    ///
    /// The first tick is due within a second of the claim, or of a [`Resume`](super::Resume). A row with a
    /// `poll_rate` of a minute or more stores when it last ran, so after a handoff or a suspension its next tick
    /// comes at the usual time instead. That does not apply to a row with [no limit](Target::NoLimit).
    pub fn poll_rate(mut self, poll_rate: Duration) -> Self {
        self.0.poll_rate = Some(poll_rate);
        self
    }

    /// Sets how many replicas run the row at once. A new row has 1 by default.
    pub fn target(mut self, target: impl Into<Target>) -> Self {
        self.0.target = Some(target.into());
        self
    }

    /// Sets the labels that a replica must have to hold the row, each with exactly this value, in place of any that
    /// it required before. A new row requires none by default. It may require 32, with names of 1 to 128 bytes and
    /// values of up to 512. They show in the views, so keep secrets out of them.
    ///
    /// If its holder lacks one of them, the row stops there and moves with its checkpoint, even if its kind is
    /// pinned. A pass that is under way has `drain_timeout` to end, and can still commit.
    ///
    /// ```
    /// # use pgfleet_actors::messages::Declare;
    /// let row = Declare::new("sync", "acme").requires([("region", "eu")]);
    /// ```
    pub fn requires<N, V>(mut self, labels: impl IntoIterator<Item = (N, V)>) -> Self
    where
        N: Into<String>,
        V: Into<String>,
    {
        let labels = labels.into_iter().map(|(name, value)| (name.into(), value.into()));
        self.0.requires = Some(labels.collect());
        self
    }

    /// Lets the row run whatever a replica's labels are, as [`requires`](Self::requires) with none.
    pub fn requires_nothing(mut self) -> Self {
        self.0.requires = Some(Labels::new());
        self
    }

    /// Sets the row's cost against other rows of its kind, from 1 to 1,000,000. A new row has 1 by
    /// default. Changing it does not restart the worker.
    ///
    /// pgfleet does not measure weights, takes no account of `poll_rate`, and never compares weights between kinds.
    /// If a row has several holders, its full weight counts on each.
    ///
    /// Small changes move nothing. If only weights have changed, a replica gives rows away only when its load is 10%
    /// above the mean of its own load and the receiver's. So with loads of 105 and 95 nothing moves, and with 120 and
    /// 80 rows do.
    pub fn weight(mut self, weight: u32) -> Self {
        self.0.weight = Some(weight);
        self
    }

    /// Sets the config, up to 1 MiB as JSON. A new row has `{}` by default. `Tick::checkpoint` says how values come
    /// back from JSON.
    ///
    /// A changed config rebuilds the worker between two ticks. It brings an extra tick only if the row is failing or
    /// its kind is [long-running](crate::Kind::long_running). Otherwise send [`Wake`](super::Wake) for one.
    pub fn config(mut self, config: impl Serialize) -> Self {
        self.0.config =
            crate::json::to_string(&config).map(Some).map_err(|error| error.to_string());
        self
    }

    /// Only creates the row: one that exists stays as it is, and one that is retired comes back as it was.
    pub fn if_absent(mut self) -> Self {
        self.0.if_absent = true;
        self
    }
}

// A config may hold credentials.
impl std::fmt::Debug for Declare {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Declaration { kind, key, .. } = &self.0;
        f.debug_struct("Declare").field("kind", kind).field("key", key).finish_non_exhaustive()
    }
}

impl Message for Declare {
    type Result = Result<u64, Error>;
}

impl RowMessage for Declare {}

impl From<Declare> for Command {
    fn from(message: Declare) -> Self {
        Declare::many([message]).into()
    }
}

/// Declares several rows at once, all or none. Made by [`Declare::many`] and [`Declare::exactly`].
#[derive(Clone, Debug)]
#[must_use]
pub struct DeclareMany {
    rows: Vec<Declare>,
    exactly: Option<String>,
}

impl Message for DeclareMany {
    type Result = Result<u64, Error>;
}

impl RowMessage for DeclareMany {}

impl From<DeclareMany> for Command {
    fn from(DeclareMany { rows, exactly }: DeclareMany) -> Self {
        Self::Declare { rows: rows.into_iter().map(|row| row.0).collect(), exactly }
    }
}
