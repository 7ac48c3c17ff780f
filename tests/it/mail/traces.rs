//! The trace context that mail carries, and the spans that the feature `opentelemetry` makes of it.

use std::time::{Duration, SystemTime};

use axum::Router;
use axum::http::HeaderMap;
use axum::routing::post;
use opentelemetry::Context;
use opentelemetry::trace::{SpanContext, SpanId, SpanKind, TraceContextExt, TraceFlags, TraceId};
use pgfleet::{Ask, BoxError, Declare, Fleet, Tell, Tick};
use tokio::task::yield_now;
use tracing::{Instrument, Level, info, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::HOUR;
use crate::support::cli::{json, ok};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica, value};
use crate::support::http::request;
use crate::support::logs::Logs;
use crate::support::spans::{Exported, InMemory};
use crate::support::wait::{eventually, eventually_eq};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const HEADER: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

fn export() -> (InMemory, Logs) {
    let spans = InMemory::default();
    let logs = Logs::capture_with(tracing_opentelemetry::layer().with_tracer(spans.clone()));
    (spans, logs)
}

/// A replica whose hourly row `x` of the kind `job` has this pass.
async fn running<F>(db: &TestDb, pass: impl Fn(Tick) -> F + Send + Sync + 'static) -> Fleet
where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    let fleet = replica(db.url(), "a", LONG).worker_fn("job", pass).start().await.unwrap();
    fleet.send(Declare::new("job", "x").poll_rate(HOUR)).await.unwrap();
    fleet
}

async fn ended(spans: &InMemory, name: &str, how_many: usize) -> Vec<Exported> {
    eventually(name, async || spans.named(name), |spans| spans.len() == how_many).await
}

/// What an app's HTTP middleware does.
fn request_span(headers: &HeaderMap) -> tracing::Span {
    let fields: Vec<_> = headers["traceparent"].to_str().unwrap().split('-').collect();
    let (trace, span) =
        (TraceId::from_hex(fields[1]).unwrap(), SpanId::from_hex(fields[2]).unwrap());
    let caller = SpanContext::new(trace, span, TraceFlags::SAMPLED, true, <_>::default());
    let span = info_span!("request");
    span.set_parent(Context::new().with_remote_span_context(caller)).unwrap();
    span
}

#[tokio::test]
async fn a_trace_from_an_http_request_reaches_its_mails_spans_and_the_handlers_own() {
    let ((spans, _logs), db) = (export(), TestDb::new().await);
    let fleet = running(&db, async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<String>().await? {
            info!("taken");
            let tx = tick.transaction().await?;
            mail.done_in(&tx).instrument(info_span!("answer")).await?;
            tx.commit().await?;
            info!("committed");
        }
        info!("no mail");
        Ok(())
    })
    .await;
    let handler = async move |headers: HeaderMap| {
        let send = async {
            fleet.ask(Ask::<()>::new("job", "x", "asked")).await.unwrap();
            fleet.send(Tell::new("job", "x", "told")).await.unwrap();
        };
        send.instrument(request_span(&headers)).await;
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(handler))).into_future());
    request(address, "POST /", &[&format!("traceparent: {HEADER}")], "").await.assert(200, "");

    let request = ended(&spans, "request", 1).await.remove(0).context;
    let [asked, told] = &ended(&spans, "mail", 2).await[..] else { unreachable!() };
    assert_eq!(asked.context.trace_id().to_string(), TRACE);
    assert_eq!((asked.parent, &asked.kind), (Some(request.span_id()), &Some(SpanKind::Server)));
    assert_eq!((told.parent, &told.kind), (None, &Some(SpanKind::Consumer)));
    let links: Vec<_> = told.links.iter().map(|link| (link.trace_id(), link.span_id())).collect();
    assert_eq!(links, [(request.trace_id(), request.span_id())]);
    for (mail, answer) in [asked, told].into_iter().zip(spans.named("answer")) {
        assert_eq!(answer.parent, Some(mail.context.span_id()));
        assert_eq!(mail.events, ["taken", "committed"]);
    }
    assert_eq!(spans.named("answer").len(), 2);
}

#[tokio::test]
async fn no_mails_span_takes_in_what_may_belong_to_another_mail_or_task() {
    let ((spans, logs), db) = (export(), TestDb::new().await);
    let fleet = running(&db, async |tick: Tick| {
        let first = tick.receive::<i32>().await?;
        tokio::spawn(async { info!("in another task") }).await?;
        info!("with one");
        let second = tick.receive::<i32>().await?;
        yield_now().await;
        info!("with two");
        second.span().in_scope(|| info!("by hand"));
        first.done().await?;
        drop(first);
        info!("with what is left");
        second.done().await?;
        drop(second);
        let _third = tick.receive::<i32>().await?;
        info!("with the third");
        panic!("with a span entered");
    })
    .await;
    let began = SystemTime::now();
    for body in 1..=3 {
        fleet.send(Tell::new("job", "x", body).traceparent(HEADER)).await.unwrap();
    }
    let mail = eventually("three spans", async || spans.named("mail"), |all| all.len() >= 3).await;
    let events: Vec<_> = mail[..3].iter().map(|span| span.events.join(", ")).collect();
    assert_eq!(events, ["with one", "by hand", "with the third"]);
    assert!(began < mail[0].ended && mail[0].ended < mail[1].ended);
    let names = |text| Vec::from_iter(logs.containing(text)[0].spans.iter().map(|span| span.0));
    assert_eq!(names("with one"), ["mail", "pass"]);
    assert_eq!(names("with two"), ["pass"]);
    assert!(names("in another task").is_empty());
    assert!(tracing::Span::current().is_none());
}

#[tokio::test]
async fn a_context_set_by_hand_or_in_sql_arrives_and_an_invalid_one_fails_no_message() {
    let db = TestDb::new().await;
    let (seen, mut arrived) = tokio::sync::mpsc::unbounded_channel();
    let fleet = running(&db, move |tick: Tick| {
        let seen = seen.clone();
        async move {
            while let Some(mail) = tick.try_receive::<()>().await? {
                seen.send(mail.traceparent().map(str::to_owned))?;
                mail.done().await?;
            }
            Ok(())
        }
    })
    .await;
    let sql = db.client().await;
    let no_trace = HEADER.replace(TRACE, &"0".repeat(32));
    for (header, expected) in [(HEADER, Some(HEADER)), ("x\u{1}", None), (&no_trace, None)] {
        let tell = Tell::new("job", "x", ()).traceparent(header);
        fleet.send(tell.clone()).await.unwrap();
        fleet.send_in(&sql, tell.clone()).await.unwrap();
        fleet.send(tell.after(Duration::from_millis(10)).timer("soon")).await.unwrap();
        fleet.ask(Ask::<()>::new("job", "x", ()).traceparent(header)).await.unwrap();
        let in_sql = "SELECT pgfleet.tell('job', 'x', 'null', traceparent => $1)";
        sql.execute(in_sql, &[&header]).await.unwrap();
        for _ in 0..5 {
            let found = crate::support::wait::within("mail", arrived.recv()).await.unwrap();
            assert_eq!(found.as_deref(), expected);
        }
    }
}

#[tokio::test]
async fn a_failure_has_the_trace_id_of_the_mail_that_it_left_unanswered() {
    let (logs, db) = (Logs::capture(), TestDb::new().await);
    let fleet = running(&db, async |tick: Tick| {
        while let Some(mail) = tick.try_receive::<bool>().await? {
            assert!(mail.body(), "it went wrong");
            mail.done().await?;
        }
        Ok(())
    })
    .await;
    let (mut sql, other) = (db.client().await, HEADER.replace("0af7", "1111"));
    let both = sql.transaction().await.unwrap();
    fleet.send_in(&both, Tell::new("job", "x", true).traceparent(other)).await.unwrap();
    fleet.send_in(&both, Tell::new("job", "x", false).traceparent(HEADER)).await.unwrap();
    both.commit().await.unwrap();

    let stored = "SELECT string_agg(trace_id, ' ') FROM pgfleet.run WHERE outcome = 'failed'";
    let look = async || value::<Option<String>>(&sql, stored).await;
    eventually_eq("the failure's trace id", look, Some(TRACE.to_owned())).await;
    let warnings = logs.at_least(Level::WARN);
    let failure = warnings.iter().find(|line| line.message == "a pass failed").unwrap();
    assert_eq!(failure.field("trace_id"), Some(TRACE));
    assert!(ok(db.url(), "runs job x").await.contains(&format!(" (trace {TRACE})")));
    let runs = json(db.url(), "runs job x").await;
    assert!(runs.as_array().unwrap().iter().any(|run| run["trace_id"] == TRACE), "{runs}");
}

#[tokio::test]
async fn a_failure_without_mail_has_the_trace_id_of_its_pass() {
    let ((spans, _logs), db) = (export(), TestDb::new().await);
    let _fleet = running(&db, async |_: Tick| {
        info_span!("call").in_scope(|| Err("the vendor is down".into()))
    })
    .await;
    let trace_id = ended(&spans, "call", 1).await[0].context.trace_id().to_string();
    let (sql, stored) = (db.client().await, "SELECT max(trace_id) FROM pgfleet.run");
    let look = async || value::<Option<String>>(&sql, stored).await;
    eventually_eq("the failure's trace id", look, Some(trace_id)).await;
}
