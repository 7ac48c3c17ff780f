//! The chaos run: six replica processes add to a ledger while faults hit them and the server.
//!
//! The replicas have a TTL of 2 s, three of them have a `crash_grace` of 250 ms, and the server is durable. They
//! write from plain passes on tokio-postgres, sqlx and the SQL fence, from schedules and cursors on sqlx, and
//! from cursors with receipts. They are killed, stopped, terminated, cut off and silenced at random. Their
//! commits arrive late or lose their answers, and the server is crashed.
//!
//! Every process also sends mail, and rolls some of it back. On-demand rows retire and come back meanwhile, and
//! get timers that are replaced and cancelled, and tells and asks with repeated keys. None of that mail may be
//! lost, doubled, early, or answered after its cancellation.
//!
//! A second test removes the fence's check, to show that the audit catches late commits. The suite runs a short
//! version of each.
//!
//! `PGFLEET_CHAOS_FAULTS` sets the length and `PGFLEET_CHAOS_SEED` the seed. A seed fixes each
//! replica's faults and their lengths, but not what the replica is doing when they hit.

mod bad;
mod carts;
mod faults;
mod ledger;
mod mail;
mod replica;
mod steps;

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pgfleet::testing::TempPostgres;
use pgfleet::{Declare, Fleet};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde_json::json;

use self::carts::Counts;
use self::faults::{Storm, Victim};
use self::ledger::{Audit, Guards};
use self::mail::MailAudit;
pub use self::replica::Replica;
use crate::support::db::TestDb;
use crate::support::fleet::value;
use crate::support::wait::{eventually, eventually_eq};

const TTL: Duration = Duration::from_secs(2);
const REPLICAS: usize = 6;

/// A sweep can end only its own role's transactions. With two roles, about half of the stale ones
/// live on to meet the fence.
const ROLES: [&str; 2] = ["left_hand", "right_hand"];

/// How far past its length a run may go, while the fence has not yet been put to the test.
const EXTRA_FAULTS: usize = 900;

const NO_CHECK: &str =
    "CREATE OR REPLACE FUNCTION pgfleet._check_fence(of_token bigint) RETURNS bigint
                        RETURN (SELECT worker_id FROM pgfleet.slot WHERE token = of_token)";

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}, not a whole number")))
}

fn rows() -> Vec<Declare> {
    let passes = replica::KINDS.map(|kind| (kind, json!({}), 3));
    let steps = steps::configs().map(|(kind, config)| (kind, config, 2));
    let mailboxes = mail::KINDS.map(|kind| (kind, json!({}), mail::ROWS_OF_EACH));
    let rows =
        passes.into_iter().chain(steps).chain(mailboxes).flat_map(|(kind, config, count)| {
            (0..count).map(move |n| Declare::new(kind, format!("{kind}-{n}")).config(&config))
        });
    rows.chain(bad::rows()).map(|row| row.poll_rate(Duration::from_millis(100))).collect()
}

async fn prepare(sabotage: &str) -> TestDb {
    let server = TempPostgres::builder().durable().setting("track_commit_timestamp", "on");
    let db = TestDb::private_with(server).await;
    let fleet = Fleet::builder(db.url()).start().await.unwrap();
    fleet.send(Declare::many(rows())).await.unwrap();
    fleet.shutdown().await.unwrap();

    let sql = db.client().await;
    sql.batch_execute(ledger::TABLES).await.unwrap();
    sql.batch_execute(steps::EVENTS).await.unwrap();
    sql.batch_execute(mail::TABLES).await.unwrap();
    sql.batch_execute(carts::TABLES).await.unwrap();
    sql.batch_execute(bad::TABLES).await.unwrap();
    sql.batch_execute(sabotage).await.unwrap();
    for role in ROLES {
        let create = format!(
            "CREATE ROLE {role} LOGIN PASSWORD '{}' IN ROLE pg_read_all_data, pg_write_all_data",
            db.password()
        );
        sql.batch_execute(&create).await.unwrap();
    }
    db
}

/// Injects at least `faults` faults, and goes on until `enough` is content. Then it lets every row
/// recover, and audits the ledger.
async fn run(
    sabotage: &str,
    faults: usize,
    enough: impl AsyncFn(&TestDb) -> bool,
) -> (Audit, MailAudit, Guards, [Counts; 2]) {
    // Two storms at once would starve each other's replicas on a small machine.
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    let faults = variable("PGFLEET_CHAOS_FAULTS").unwrap_or(faults);
    let seed = variable("PGFLEET_CHAOS_SEED").unwrap_or_else(rand::random::<u32>);
    println!("PGFLEET_CHAOS_SEED={seed} PGFLEET_CHAOS_FAULTS={faults}");
    let mut seeds = SmallRng::seed_from_u64(seed.into());
    let db = prepare(sabotage).await;
    let writer = tokio::spawn(steps::write_events(db.url().to_owned()));
    let operator = tokio::spawn(bad::operate(db.url().to_owned()));
    let starting = (0..REPLICAS).map(|n| Victim::start(&db, n, ROLES[n % ROLES.len()]));
    let mut victims = join_all(starting).await;

    let (storm, began) = (Storm::default(), Instant::now());
    let suffering =
        victims.iter_mut().map(|victim| victim.suffer(&storm, SmallRng::from_rng(&mut seeds)));
    let suffering = join_all(suffering);
    let over = async |db: &TestDb| {
        storm.total() >= faults && (storm.total() >= faults + EXTRA_FAULTS || enough(db).await)
    };
    let crashing = storm.crash_until(db, SmallRng::from_rng(&mut seeds), over);
    let (db, _) = tokio::join!(crashing, suffering);
    println!("{} faults in {:.0?}: {storm}", storm.total(), began.elapsed());

    let sql = db.client().await;
    let calm: String = value(&sql, "SELECT now()::text").await;
    let stuck = format!(
        "SELECT ARRAY(SELECT concat_ws(': ', key, last_error) FROM pgfleet.worker_state
                      WHERE kind NOT LIKE 'bad-%' AND key NOT IN (SELECT key FROM ledger WHERE at > '{calm}'))"
    );
    let stuck = async || value::<Vec<String>>(&sql, &stuck).await;
    eventually_eq("the rows that do not run after the faults", stuck, [""; 0]).await;
    writer.abort();
    // A long storm leaves a backlog, so the deadline is for each step towards its end.
    let mut owed = i64::MAX;
    while owed > 0 {
        let now_owed = async || value::<i64>(&sql, steps::OWED).await;
        owed =
            eventually("the schedules and cursors to owe less", now_owed, |now| *now < owed).await;
    }
    if sabotage.is_empty() {
        bad::audit(&sql).await;
    }
    let old_mail = format!(
        "SELECT count(*) FROM pgfleet.mail WHERE sent_at < '{calm}' AND kind NOT LIKE 'bad-%'"
    );
    eventually_eq("the mail that is left", async || value::<i64>(&sql, &old_mail).await, 0).await;

    operator.abort();
    let told = join_all(victims.into_iter().map(Victim::finish)).await;
    let audit = Audit::of(&sql, &told.concat()).await;
    let (mail, guards) = (MailAudit::of(&sql).await, Guards::of(&db));
    let carts = [Counts::of_wrongs(&sql).await, Counts::of_events(&sql).await];
    println!("{audit}\n{mail}\n{guards}\n{carts:?}");
    let quick = "SELECT ARRAY(SELECT replica FROM pgfleet.history WHERE reason = 'session closed')";
    let quick: Vec<String> = value(&sql, quick).await;
    println!("{} claims were freed because a session had closed", quick.len());
    let has_grace = |name: &String| (0..REPLICAS / 2).any(|n| *name == format!("replica-{n}"));
    assert!(quick.iter().all(has_grace), "{quick:?}");
    assert!(faults < 300 || !quick.is_empty(), "no lease was ended early in a long run");
    (audit, mail, guards, carts)
}

#[tokio::test]
async fn no_fault_leaves_a_late_commit_a_gap_or_a_duplicate() {
    let tested = |guards: &Guards| guards.refused_commits.iter().all(|&count| count > 0);
    let enough = async |db: &TestDb| {
        let told = "SELECT count(*) FROM ledger WHERE id IS NOT NULL";
        let sql = db.client().await;
        tested(&Guards::of(db))
            && value::<i64>(&sql, told).await >= 200
            && Counts::of_events(&sql).await.has_each()
    };
    let (audit, mail, guards, [wrongs, events]) = run("", 30, enough).await;

    assert_eq!((audit.late, audit.gaps, audit.duplicates), (0, 0, 0));
    assert_eq!((audit.confirmed_but_missing, audit.denied_but_present), (0, 0));
    assert_eq!(audit.wrong_checkpoints, 0);
    assert_eq!((mail.lost, mail.doubled, mail.never_sent, mail.out_of_order), (0, 0, 0, 0));
    assert!(wrongs.has_none(), "{wrongs:?}");
    assert!(events.has_each(), "something never happened: {events:?}");
    assert!(tested(&guards), "no stale commit reached the fence");
    assert!(
        audit.confirmed >= 100 && audit.takeovers >= 5 && mail.handled >= 20,
        "too little happened"
    );
}

#[tokio::test]
async fn a_fence_without_its_check_is_caught() {
    let caught = async |db: &TestDb| Audit::of(&db.client().await, &[]).await.late > 0;
    let (audit, ..) = run(NO_CHECK, 1, caught).await;
    assert!(audit.late > 0);
}
