//! Values as people type them, and as their editors save them.

use std::io::{Seek, Write};

use serde_json::json;

use super::migrated;
use crate::support::cli::{Ran, command, fails, finish, json, ok};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::wait::eventually;

async fn declare(db: &TestDb, flag: &str, value: &str) -> Ran {
    finish(&mut command(db.url(), &["declare", "sync", "x", flag, value])).await
}

async fn with_input(db: &TestDb, line: &str, input: &[u8]) -> Ran {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input).unwrap();
    file.rewind().unwrap();
    finish(command(db.url(), &line.split(' ').collect::<Vec<_>>()).stdin(file)).await
}

#[tokio::test]
async fn a_duration_is_read_in_any_case_and_refused_if_it_has_two_readings() {
    let db = migrated().await;
    for (typed, why) in [("1,000ms", "1000"), ("3,600s", "3600"), ("5M", "months")] {
        let ran = declare(&db, "--poll-rate", typed).await;
        assert!(ran.code == 2 && ran.err.contains("ambiguous") && ran.err.contains(why), "{ran:?}");
    }
    assert_eq!(declare(&db, "--poll-rate", "5 Minutes").await.code, 0);
    assert_eq!(json(db.url(), "workers").await[0]["poll_rate"], 300);
}

#[tokio::test]
async fn since_takes_a_time() {
    let db = migrated().await;
    let failing = async |_: pgfleet::Tick| Err("no".into());
    let fleet = replica(db.url(), "a", LONG).worker_fn("sync", failing).start().await.unwrap();
    ok(db.url(), "declare sync x --poll-rate 1h").await;
    eventually("a run", async || json(db.url(), "runs").await, |runs| *runs != json!([])).await;
    fleet.shutdown().await.unwrap();
    for listing in ["history --event claimed", "runs"] {
        let all = json(db.url(), listing).await;
        let at: pgfleet::inspect::Timestamp = all[0]["at"].as_str().unwrap().parse().unwrap();
        assert_eq!(json(db.url(), &format!("{listing} --since {at}")).await, all);
        let later = at + std::time::Duration::from_secs(600);
        assert_eq!(json(db.url(), &format!("{listing} --since {later}")).await, json!([]));
        ok(db.url(), &format!("top --since {at}")).await;
    }
    fails(db.url(), "runs --since 2027-01-02T03:04:05", 2, "offset").await;
    fails(db.url(), "top --since 2001-01-02T03:04:05Z", 2, "kept for 1h").await;
    fails(db.url(), "top --since 2999-01-02T03:04:05Z", 2, "has not come").await;
}

#[tokio::test]
async fn a_required_label_is_read_as_a_selector_is_written() {
    let db = migrated().await;
    for typed in ["region==eu", "region = eu", " region == eu ", "region=\"eu\"", "region='eu'"] {
        assert_eq!(declare(&db, "--requires", typed).await.code, 0);
        assert_eq!(json(db.url(), "workers").await[0]["requires"], json!({"region": "eu"}));
    }
    for typed in ["region!=us", "region != us", "cores>=4", "region=~eu", "region=eu zone=a"] {
        assert_eq!(declare(&db, "--requires", typed).await.code, 2, "{typed}");
    }
    assert_eq!(json(db.url(), "workers").await[0]["requires"], json!({"region": "eu"}));
}

#[tokio::test]
async fn json_is_read_after_a_bom_and_a_nul_is_named() {
    let db = migrated().await;
    let (text, declare) = ("\u{feff}{\"city\": \"Tromsø 🌍\"}\r\n", "declare sync x --config -");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for input in [text.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        ok(db.url(), "declare sync x --config {}").await;
        assert_eq!(with_input(&db, declare, &input).await.code, 0);
        assert_eq!(json(db.url(), "workers").await[0]["config"], json!({"city": "Tromsø 🌍"}));
    }
    ok(db.url(), "tell sync x \u{feff}1").await;
    ok(db.url(), "suspend sync x").await;
    for line in [declare, "tell sync x -", "checkpoint set sync x -"] {
        for (input, why) in
            [(&b"{\0}\0"[..], "NUL"), (br#""a\u0000""#, "NUL"), (b"\"Troms\xf8\"", "UTF-8")]
        {
            let ran = with_input(&db, line, input).await;
            assert!(ran.code == 2 && ran.err.contains(why), "{line}: {ran:?}");
        }
    }
}
