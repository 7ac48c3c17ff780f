//! The commands that change rows and replicas.

use std::collections::BTreeSet;
use std::time::Duration;

use pgfleet::inspect::{Instance, Query};
use pgfleet::{
    Declare, Fire, MANAGER_KIND, Remove, Resume, Retire, Suspend, Wake, WithdrawFirings,
};
use pgfleet_actors::model::ROWS_FROM_PREFIX;
use tokio::time::{Instant, sleep};

use crate::args::{self, Rows};
use crate::context::{Context, Filter};
use crate::failure::Failure;
use crate::not_running;
use crate::screen::{note, say};
use crate::text::{count, exact};

/// The pause between two looks of `--wait`.
const PAUSE: Duration = Duration::from_millis(200);

pub async fn declare(db: &Context, args: args::Declare) -> Result<(), Failure> {
    let mut message = Declare::new(&args.kind, &args.key);
    if let Some(poll_rate) = args.poll_rate {
        message = message.poll_rate(poll_rate);
    }
    if let Some(target) = args.target {
        message = message.target(target);
    }
    if let Some(scope) = args.scope {
        message = message.scope(scope);
    }
    let mut names = BTreeSet::new();
    if let Some((name, _)) = args.requires.iter().find(|(name, _)| !names.insert(name)) {
        let why = format!("--requires names {name:?} twice, and a label has only one value");
        return Err(Failure::Usage(why));
    }
    if args.requires_nothing || !args.requires.is_empty() {
        message = message.requires(args.requires);
    }
    if let Some(weight) = args.weight {
        message = message.weight(weight);
    }
    if let Some(config) = args.config {
        let config = args::json("the config", config)?;
        #[cfg(feature = "schedule")]
        crate::schedule::check(db, (&args.kind, &args.key), args.if_absent, &config).await?;
        message = message.config(config);
    }
    if args.if_absent {
        message = message.if_absent();
    }
    // Telling the two apart shows a mistyped key, which creates a row instead of changing one.
    let row = Filter::row(Some(&args.kind), Some(&args.key));
    let existed = db.sql.count("worker", &row).await? > 0;
    let was_retired = count_retired(db, &row).await > Some(0);
    let done = match db.actions().send(message).await? {
        0 => "unchanged",
        _ if existed => "updated",
        _ if was_retired => "brought back",
        _ => "created",
    };
    say(&format!("{done}: kind {:?}, key {:?}", args.kind, args.key))?;
    #[cfg(feature = "schedule")]
    crate::schedule::show_next_firings(db, &row, &args.key).await?;
    not_running::explain(db, &args.kind, Some(&args.key)).await;
    Ok(())
}

pub async fn retire(db: &Context, rows: Rows) -> Result<(), Failure> {
    if rows.kind == MANAGER_KIND {
        return Err(Failure::No("a manager row cannot be retired; suspend it instead".into()));
    }
    if rows.kind.starts_with(ROWS_FROM_PREFIX) {
        return Err(Failure::No("a query's row cannot be retired; suspend it instead".into()));
    }
    let found = find(db, &rows).await?;
    let message = match &rows.key {
        Some(key) => Retire::new(&rows.kind, key).if_exists(),
        None => Retire::kind(&rows.kind),
    };
    let retired = db.actions().send(message).await?;
    report("retired", retired, found)?;
    if retired < found {
        note("a row of a kind that is on demand stays while it has mail; see `pgfleet mail list`");
    }
    Ok(())
}

pub async fn remove(db: &Context, rows: Rows, confirm: Option<u64>) -> Result<(), Failure> {
    let is_unknown = |removed| removed == 0 && !rows.if_exists;
    if let Some(key) = &rows.key {
        return match db.actions().send(Remove::new(&rows.kind, key).if_exists()).await? {
            removed if is_unknown(removed) => Err(unknown(&rows.kind, Some(key))),
            removed => report("removed", removed, removed),
        };
    }
    let retired = count_retired(db, &filter(&rows)).await;
    let found = db.sql.count("worker", &filter(&rows)).await? + retired.unwrap_or(0);
    let refusal = |found| {
        format!(
            "this would remove {} of kind {:?}, with any checkpoints; to do so, give --confirm {found}",
            count(found, "row"),
            rows.kind
        )
    };
    let expected = match confirm {
        // Only the removal itself can count the retired rows for this role.
        Some(expected) if retired.is_none() => expected,
        _ if is_unknown(found) => return Err(unknown(&rows.kind, None)),
        _ if found == 0 => return report("removed", 0, 0),
        None => return Err(Failure::Usage(refusal(found))),
        Some(expected) if expected != found => return Err(Failure::No(refusal(found))),
        Some(expected) => expected,
    };
    db.transaction(async |client| {
        match db.fleet.send_in(client, Remove::kind(&rows.kind)).await? {
            removed if removed == expected => Ok(()),
            // Rows came or went since they were counted.
            removed => Err(Failure::No(refusal(removed))),
        }
    })
    .await?;
    report("removed", expected, expected)
}

pub async fn suspend(
    db: &Context,
    rows: Rows,
    reason: Option<String>,
    wait: bool,
) -> Result<(), Failure> {
    if wait && rows.kind == MANAGER_KIND {
        let why = "nothing was suspended: a manager row has no instance to wait for; leave --wait out, and watch `pgfleet replicas`";
        return Err(Failure::No(why.into()));
    }
    let found = find(db, &rows).await?;
    let mut message = match &rows.key {
        Some(key) => Suspend::new(&rows.kind, key).if_exists(),
        None => Suspend::kind(&rows.kind),
    };
    if let Some(reason) = reason {
        message = message.reason(reason);
    }
    report("suspended", db.actions().send(message).await?, found)?;
    if wait { stopped(db, &filter(&rows)).await } else { Ok(()) }
}

pub async fn resume(db: &Context, rows: Rows, reason: Option<String>) -> Result<(), Failure> {
    let found = find(db, &rows).await?;
    let mut message = match &rows.key {
        Some(key) => Resume::new(&rows.kind, key).if_exists(),
        None => Resume::kind(&rows.kind),
    };
    if let Some(reason) = reason {
        message = message.reason(reason);
    }
    report("resumed", db.actions().send(message).await?, found)
}

pub async fn wake(db: &Context, rows: Rows) -> Result<(), Failure> {
    let found = find(db, &rows).await?;
    let message = match &rows.key {
        Some(key) => Wake::new(&rows.kind, key).if_exists(),
        None => Wake::kind(&rows.kind),
    };
    report("woke", db.actions().send(message).await?, found)?;
    not_running::explain(db, &rows.kind, rows.key.as_ref()).await;
    Ok(())
}

pub async fn fire(
    db: &Context,
    rows: Rows,
    idempotency_key: Option<String>,
) -> Result<(), Failure> {
    let message = match &rows.key {
        Some(key) => Fire::new(&rows.kind, key).if_exists(),
        None => Fire::kind(&rows.kind),
    };
    let message = idempotency_key.into_iter().fold(message, Fire::idempotency_key);
    // A row that is retired still knows its keys.
    let (fired, found) = match (find(db, &rows).await, db.actions().send(message).await) {
        (Err(_), Ok(1)) => (1, 1),
        (Ok(0), fired) => (fired?, 0),
        (found, fired) => {
            let found = found?;
            (fired.map_err(Failure::refusal)?, found)
        }
    };
    report("asked to fire", fired, found)?;
    not_running::explain(db, &rows.kind, rows.key.as_ref()).await;
    Ok(())
}

pub async fn withdraw(db: &Context, rows: Rows) -> Result<(), Failure> {
    find(db, &rows).await?;
    let message = match &rows.key {
        Some(key) => WithdrawFirings::new(&rows.kind, key).if_exists(),
        None => WithdrawFirings::kind(&rows.kind),
    };
    say(&format!("withdrew {}", count(db.actions().send(message).await?, "requested firing")))
}

pub async fn move_row(db: &Context, args: args::Move) -> Result<(), Failure> {
    let args::Move { kind, key, to, wait } = &args;
    let row = format!("kind {kind:?}, key {key:?}");
    let before = holders(db, kind, key).await?;
    if !db.actions().move_row(kind, key, to.as_deref()).await.map_err(Failure::refusal)? {
        return say(&format!("already there: {row}"));
    }
    say(&format!("asked to move: {row}"))?;
    if !wait {
        return Ok(());
    }
    let has_arrived = |holder: &&Instance| match to {
        Some(name) => holder.replica == *name,
        None => before.iter().all(|old| old.replica_id != holder.replica_id),
    };
    // The lowest slot is the one that moves. Any new claim on it is the end of this move.
    let moved = before.iter().min_by_key(|old| old.slot);
    let is_new_claim = |holder: &&Instance| {
        moved.is_some_and(|old| holder.slot == old.slot && holder.token > old.token)
    };
    let deadline = Instant::now() + db.timeout;
    loop {
        let holders = holders(db, kind, key).await?;
        if let Some(holder) = holders.iter().find(has_arrived) {
            return say(&format!("it runs on {:?}", holder.replica));
        }
        if let Some(Instance { replica, .. }) = holders.iter().find(is_new_claim) {
            let is_back = moved.is_some_and(|old| old.replica == *replica);
            let place = if is_back { "is back on" } else { "went to" };
            return Err(Failure::No(format!(
                "the row {place} {replica:?}: its receiver did not take it, or gave it up again; \
                 see `pgfleet history`"
            )));
        }
        if Instant::now() >= deadline {
            let waited = exact(db.timeout);
            let why = format!("the row had not arrived after {waited}; see `pgfleet history`");
            return Err(Failure::No(why));
        }
        sleep(PAUSE).await;
    }
}

async fn holders(db: &Context, kind: &str, key: &str) -> Result<Vec<Instance>, Failure> {
    Ok(db.inspector.list(&Query::new().kind(kind).key(key).limit(u32::MAX)).await?.items)
}

pub async fn drain(db: &Context, replica: &str, wait: bool) -> Result<(), Failure> {
    let told = db.actions().drain(replica).await?;
    if told == 0 {
        let why = format!("no live replica is named {replica:?}; see `pgfleet replicas`");
        return Err(Failure::No(why));
    }
    say(&format!("told {} named {replica:?} to drain", count(told, "replica")))?;
    if db.sql.count("replica", &Filter::default().and("state = ?", Some("active"))).await? == 0 {
        note("no replica is active now, so the rows wait for one");
    }
    // By lease, as a replica that restarts under the same name may claim again.
    let held = format!(
        "replica_id IN (SELECT id FROM {}.replica WHERE name = ? AND state = 'draining')",
        db.schema
    );
    if wait { stopped(db, &Filter::default().and(&held, Some(replica))).await } else { Ok(()) }
}

fn filter(rows: &Rows) -> Filter {
    Filter::row(Some(&rows.kind), rows.key.as_ref())
}

/// Counts the selected rows. To find none is an error, as the name is most likely mistyped.
async fn find(db: &Context, rows: &Rows) -> Result<u64, Failure> {
    match db.sql.count("worker", &filter(rows)).await? {
        0 if rows.if_exists => Ok(0),
        0 if rows.key.is_some() && count_retired(db, &filter(rows)).await > Some(0) => {
            Err(Failure::No("the row is retired; `pgfleet declare` brings it back".into()))
        }
        0 => Err(unknown(&rows.kind, rows.key.as_deref())),
        found => Ok(found),
    }
}

/// `None` if it cannot be told, as for a role that may change rows but not read the view.
async fn count_retired(db: &Context, filter: &Filter) -> Option<u64> {
    db.sql.count("retired", filter).await.ok()
}

pub fn unknown(kind: &str, key: Option<&str>) -> Failure {
    let key = key.map(|key| format!(" with key {key:?}")).unwrap_or_default();
    Failure::No(format!("there is no row of kind {kind:?}{key}"))
}

fn report(verb: &str, changed: u64, found: u64) -> Result<(), Failure> {
    match found.saturating_sub(changed) {
        0 => say(&format!("{verb} {}", count(changed, "row"))),
        rest => say(&format!("{verb} {}; {rest} unchanged", count(changed, "row"))),
    }
}

/// Waits until no instance passes the filter.
async fn stopped(db: &Context, filter: &Filter) -> Result<(), Failure> {
    let deadline = Instant::now() + db.timeout;
    loop {
        match db.sql.count("instance", filter).await? {
            0 => return Ok(()),
            left if Instant::now() >= deadline => {
                let (left, waited) = (count(left, "instance"), exact(db.timeout));
                return Err(Failure::No(format!("{left} had not stopped after {waited}")));
            }
            _ => sleep(PAUSE).await,
        }
    }
}
