//! The commands that change rows.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Backend, Client, HOUR, KIND, OTHER};
use crate::Error;
use crate::messages::{
    Declare, Fire, Remove, Resume, SetPollRate, SetTarget, Suspend, Wake, WithdrawFirings,
};
use crate::model::{Row, Target};
use crate::store::Report;
use crate::store::command::Command;

fn fields(row: &Row) -> (Duration, Option<u32>, bool, Value) {
    let details = row.details.as_ref().expect("the row is held");
    (details.poll_rate, row.target, row.suspended, serde_json::from_str(&details.config).unwrap())
}

/// Three rows of one kind, and one of another.
async fn populated(backend: &impl Backend) -> Client {
    let client = Client::new(backend).await;
    let rows = ["a", "b", "c"].map(|key| Declare::new(KIND, key));
    let rows = rows.into_iter().chain([Declare::new(OTHER, "other")]);
    assert_eq!(client.apply(Declare::many(rows)).await, 4);
    client
}

/// It never undoes a suspension.
pub async fn a_declaration_sets_only_the_fields_that_it_names(backend: &impl Backend) {
    let (client, key) = (Client::new(backend).await, "it's \"é\", {a}\\");
    let (row, rate) = (|| Declare::new(KIND, key), Duration::from_micros(1500));
    assert_eq!(client.apply(row()).await, 1);
    assert_eq!(client.row(key).await.details, None);
    client.claim(client.row(key).await.id).await;
    let created = client.row(key).await;
    assert_eq!(fields(&created), (Duration::from_secs(1), Some(1), false, json!({})));
    client.apply(Suspend::new(KIND, key)).await;
    for change in [row().poll_rate(rate), row().target(Target::NoLimit), row().config([1])] {
        assert_eq!(client.apply(change).await, 1);
    }
    let changed = client.row(key).await;
    assert_eq!((changed.id, fields(&changed)), (created.id, (rate, None, true, json!([1]))));
}

/// Nor does one that is only for an absent row.
pub async fn a_declaration_that_differs_in_nothing_changes_nothing(backend: &impl Backend) {
    let mut client = Client::new(backend).await;
    let row = Declare::new(KIND, "a").scope("eu").poll_rate(HOUR).target(2).config(json!({"n": 1}));
    assert_eq!(client.apply(row.clone().if_absent()).await, 1);
    client.list().await;
    for same in [row.clone(), Declare::new(KIND, "a"), row.target(3).if_absent()] {
        assert_eq!(client.apply(same).await, 0);
    }
    assert_eq!(client.list().await.changed, []);
}

/// The rows that stay keep their lives.
pub async fn declaring_exactly_retires_the_other_rows_of_the_kind(backend: &impl Backend) {
    let client = populated(backend).await;
    let kept = client.row("a").await;
    assert_eq!(
        client.apply(Declare::exactly(KIND, ["a", "d"].map(|key| Declare::new(KIND, key)))).await,
        3
    );
    assert_eq!(client.keys().await, ["a", "d", "other"]);
    assert_eq!(client.row("a").await, kept);
    assert_eq!(client.apply(Declare::exactly(KIND, [])).await, 2);
    assert_eq!(client.keys().await, ["other"]);
}

/// A wake counts every row that it selects.
pub async fn an_action_counts_the_rows_that_it_changed(backend: &impl Backend) {
    let client = populated(backend).await;
    let bystander = client.row("other").await;
    let cases: [(Command, Command); 5] = [
        (SetPollRate::new(KIND, "a", HOUR).into(), SetPollRate::kind(KIND, HOUR).into()),
        (SetTarget::new(KIND, "a", 4).into(), SetTarget::kind(KIND, 4).into()),
        (Suspend::new(KIND, "a").into(), Suspend::kind(KIND).into()),
        (Resume::new(KIND, "a").into(), Resume::kind(KIND).into()),
        (Remove::new(KIND, "a").if_exists().into(), Remove::kind(KIND).into()),
    ];
    for (one, all) in cases {
        assert_eq!(client.apply(Wake::kind(KIND)).await, 3);
        for (command, count) in [(&one, 1), (&one, 0), (&all, 2), (&all, 0)] {
            assert_eq!(client.apply(command.clone()).await, count, "{command:?}");
        }
    }
    assert_eq!(client.look().await.rows, [bystander]);
}

/// The error names the row.
pub async fn an_unknown_row_is_an_error_unless_allowed_for(backend: &impl Backend) {
    let client = populated(backend).await;
    let commands: [Command; 7] = [
        Fire::new(KIND, "other").into(),
        Remove::new(KIND, "other").into(),
        Suspend::new(KIND, "other").into(),
        Resume::new(KIND, "other").into(),
        SetPollRate::new(KIND, "other", HOUR).into(),
        SetTarget::new(KIND, "other", 2).into(),
        Wake::new(KIND, "other").into(),
    ];
    for command in commands {
        let unknown = Error::UnknownRow { kind: KIND.into(), key: "other".into() };
        assert_eq!(client.store.apply(&command).await, Err(unknown));
    }
    assert_eq!(client.apply(Wake::new(KIND, "other").if_exists()).await, 0);
    assert_eq!(client.apply(Suspend::kind("unknown")).await, 0);
}

/// Only a named row has an earlier reason replaced.
pub async fn resuming_can_go_by_the_reason(backend: &impl Backend) {
    let client = populated(backend).await;
    client.apply(Suspend::new(KIND, "a").reason("revoked")).await;
    assert_eq!(client.apply(Suspend::kind(KIND).reason("deploy")).await, 2);
    assert_eq!(client.apply(Suspend::new(KIND, "b").reason("unpaid")).await, 1);
    assert_eq!(client.apply(Resume::new(KIND, "a").reason("deploy")).await, 0);
    assert_eq!(client.apply(Resume::kind(KIND).reason("deploy")).await, 1);
    assert!(!client.row("c").await.suspended);
    assert_eq!(client.apply(Resume::kind(KIND)).await, 2);
}

/// A whole kind passes the other rows over.
pub async fn only_a_schedule_with_room_can_be_fired(backend: &impl Backend) {
    let client = populated(backend).await;
    let refusal = async |fire: Fire| match client.store.apply(&fire.into()).await {
        Err(Error::Invalid(why)) => why,
        other => panic!("{other:?}"),
    };
    let others = [json!({}), json!("cron"), json!(["cron"]), json!({"cron": 1})];
    for config in others.into_iter().chain([json!({"cron": "@daily", "url": "x"})]) {
        client.apply(Declare::new(KIND, "a").config(config)).await;
        assert!(refusal(Fire::new(KIND, "a").if_exists()).await.contains("not a schedule"));
    }
    assert!(refusal(Fire::kind(KIND)).await.contains("is a schedule"));
    assert_eq!(client.apply(Fire::kind("unknown")).await, 0);
    assert_eq!(client.apply(Fire::new(KIND, "unknown").if_exists()).await, 0);

    for key in ["b", "c"] {
        client.apply(Declare::new(KIND, key).config(json!({"cron": "@daily", "data": 1}))).await;
    }
    assert_eq!(client.apply(Fire::kind(KIND)).await, 2);
    for _ in 1..100 {
        assert_eq!(client.apply(Fire::new(KIND, "b")).await, 1);
    }
    assert!(refusal(Fire::new(KIND, "b")).await.contains("100 requested firings"));
    assert_eq!(client.apply(Fire::kind(KIND)).await, 1);
    assert_eq!(client.apply(WithdrawFirings::new(KIND, "b")).await, 100);
    assert_eq!(client.apply(WithdrawFirings::kind(KIND)).await, 2);
}

/// A holder may answer the wake, and lose the row before it has fired.
pub async fn a_requested_firing_wakes_each_new_holder(backend: &impl Backend) {
    let mut client = Client::new(backend).await;
    let row = client.put("a", |row| row.config(json!({"cron": "@daily"}))).await;
    let claim = client.claim(row).await;
    assert_eq!(claim.woken, None);
    client.list().await;
    client.apply(Fire::new(KIND, "a")).await;
    let listing = client.list().await;
    assert_eq!(listing.woken, [row]);
    let report = Report {
        token: claim.token,
        sequence: 1,
        record: None,
        woken: Some(listing.mark),
        runs: vec![],
    };
    client.store.report(&[report]).await.unwrap();
    client.release(&claim).await;
    assert!(client.claim(row).await.woken.is_some());
}
