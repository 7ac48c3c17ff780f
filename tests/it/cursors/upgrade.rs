//! Checkpoints that the schema's second version stored.

use serde_json::{Value, json};

use super::checkpoints::IDENTITY;
use super::*;
use crate::support::backup::FORMAT_2;

#[tokio::test]
async fn a_comment_becomes_fields_and_an_apps_own_checkpoint_stays_as_it_is() {
    let (db, sql) = database().await;
    db.client().await.batch_execute(FORMAT_2).await.unwrap();
    insert_ids(&sql, &[2, 52]).await;
    let seen: String = value(&sql, "SELECT pg_current_snapshot()::text").await;
    // Only `new_since`, in the comment, says that the row with id 3 is new.
    insert_ids(&sql, &[3, 53]).await;
    sql.batch_execute("ALTER TABLE event ALTER id SET INCREMENT 50").await.unwrap();
    let comment = format!(r#"{{"parts":[],"new_since":"{seen}","copies":{{"first":5,"last":6}}}}"#);
    let old = json!({
        "table": format!("public.event /* {comment} */"), "identity": value::<String>(&sql, IDENTITY).await,
        "after_id": 52, "highest_id": 52, "seen": seen, "window": null,
    });
    let mut stopped = old.clone();
    stopped["ids_went_back"] = json!(true);
    let mut odd = old.clone();
    odd["table"] = json!("public.event /* {not json} */");
    let follow = json!({"follow": "event"});
    let store = "WITH w AS (INSERT INTO pgfleet.worker (kind, key, config, poll_rate) VALUES ($1, $2, $3, '20 ms') RETURNING id)
                 INSERT INTO pgfleet.saved_checkpoint (worker_id, slot, value) SELECT id, 0, $4 FROM w";
    for (kind, key, config, stored) in [
        ("follow", "x", &follow, &old),
        ("follow", "stopped", &follow, &stopped),
        ("own", "alike", &json!({}), &stopped),
        ("feed", "odd", &json!({"follow": "@someone"}), &odd),
    ] {
        sql.execute(store, &[&kind, &key, config, stored]).await.unwrap();
    }

    let fleet = start(replica(db.url(), "a", LONG)).await;
    let stored = async |key: &str| -> Value {
        value(&sql, &format!("SELECT value FROM pgfleet.checkpoint WHERE key = '{key}'")).await
    };
    assert_eq!((stored("alike").await, stored("odd").await), (stopped, odd));
    fails_with(&sql, "stopped", "have gone back below 52").await;
    let fields = ["table", "parts", "new_since", "copies"];
    let migrated = stored("stopped").await;
    assert_eq!(
        fields.map(|field| migrated[field].clone()),
        [json!("public.event"), json!([]), json!(seen), json!({"first": 5, "last": 6})]
    );
    delivers(&sql, "x", [3, 53]).await;
    sql.batch_execute("INSERT INTO event (id, xid) VALUES (60, '3')").await.unwrap();
    delivers(&sql, "x", [3, 53, 60]).await;
    fleet.shutdown().await.unwrap();
}

#[tokio::test]
async fn an_odd_checkpoint_fails_no_upgrade_and_one_that_is_rewritten_has_no_flag() {
    let (db, sql) = database().await;
    sql.batch_execute(FORMAT_2).await.unwrap();
    let checkpoint = |more: Value| {
        let mut all = json!({"identity": "1", "after_id": null, "highest_id": 9, "seen": null, "window": null});
        all.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        all
    };
    let not_json = json!({"table": r#"event /* {"parts":[007]} */"#});
    // An older process that prunes would overlook `new_since` as a field, but cannot read a null flag.
    let cases = [
        (not_json.clone(), not_json),
        (json!({"ids_went_back": false}), json!({"ids_went_back": null})),
        (
            json!({"table": r#"event /* {"new_since":"5:5:"} */"#}),
            json!({"table": "event", "new_since": "5:5:", "ids_went_back": null}),
        ),
    ];
    let store = r#"WITH w AS (INSERT INTO pgfleet.worker (kind, key, config) VALUES ('follow', $1, '{"follow": "event"}') RETURNING id)
                   INSERT INTO pgfleet.saved_checkpoint (worker_id, slot, value) SELECT id, 0, $2 FROM w"#;
    for (key, (old, _)) in cases.iter().enumerate() {
        sql.execute(store, &[&key.to_string(), &checkpoint(old.clone())]).await.unwrap();
    }
    Fleet::builder(db.url()).start().await.unwrap().shutdown().await.unwrap();
    let migrated = "SELECT array_agg(value ORDER BY key) FROM pgfleet.checkpoint";
    assert_eq!(value::<Vec<Value>>(&sql, migrated).await, cases.map(|(_, new)| checkpoint(new)));
}
