//! Asks: who can send one, and each way in which one ends.

use futures_util::future::join_all;
use pgfleet::actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, WrapFuture};
use pgfleet::{Ask, Error, Manager, Suspend};
use tokio::sync::oneshot;

use super::*;
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::{Holder, until};
use crate::support::pgbouncer::PgBouncer;
use crate::support::wait::eventually_eq;

struct Caller(Addr<Manager>, Option<oneshot::Sender<i64>>);

impl Actor for Caller {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let asked = self.0.send(Ask::new("job", "x", 2)).into_actor(self);
        ctx.spawn(asked.map(|reply, this, _| {
            this.1.take().unwrap().send(reply.unwrap().unwrap()).unwrap();
        }));
    }
}

#[tokio::test]
async fn a_fleet_with_no_kinds_an_actor_and_a_pass_can_ask() {
    let db = TestDb::new().await;
    let _holder = doubling(replica(db.url(), "a", LONG)).await;
    let caller = Fleet::builder(db.url()).start().await.unwrap();
    assert_eq!(caller.ask(Ask::new("job", "x", 1)).await, Ok(2));

    let (manager, (sender, reply)) = (caller.addr(), oneshot::channel());
    let in_system = move || {
        pgfleet::actix::System::new().block_on(async {
            let _actor = Caller(manager, Some(sender)).start();
            reply.await.unwrap()
        })
    };
    assert_eq!(within("the actor", tokio::task::spawn_blocking(in_system)).await.unwrap(), 4);

    let relay = replica(db.url(), "b", LONG).pool_size(1).worker_fn("relay", async |tick: Tick| {
        let tx = tick.transaction().await?;
        while let Some(mail) = tick.try_receive::<i64>().await? {
            let doubled: i64 = tick.ask(Ask::new("job", "x", mail.body())).await?;
            mail.reply_in(&tx, doubled + 1).await?;
        }
        Ok(tx.commit().await?)
    });
    let _relay = relay.start().await.unwrap();
    caller.send(Declare::new("relay", "x").poll_rate(HOUR)).await.unwrap();
    assert_eq!(caller.ask(Ask::new("relay", "x", 3)).await, Ok(7));
    until(&db.client().await, "NOT EXISTS (SELECT FROM pgfleet.ask_reply)").await;
}

#[tokio::test]
async fn each_way_in_which_an_ask_fails_has_its_own_error() {
    let db = TestDb::new().await;
    let fleet = doubling(replica(db.url(), "a", LONG)).await;
    fleet
        .send(Declare::many([Declare::new("job", "off"), Declare::new("other", "x")]))
        .await
        .unwrap();
    fleet.send(Suspend::new("job", "off")).await.unwrap();
    let ask = async |ask: Ask<i64>| fleet.ask(ask).await.unwrap_err();

    assert!(matches!(ask(Ask::new("job", "absent", 1)).await, Error::UnknownRow { .. }));
    assert!(matches!(ask(Ask::new("job", "off", 1)).await, Error::Suspended { .. }));
    assert!(matches!(ask(Ask::new("other", "x", 1)).await, Error::Unserved { .. }));
    assert_eq!(ask(Ask::new("job", "x", -1)).await, Error::Refused("it's negative".into()));
    let unreadable = ask(Ask::new("job", "x", "text")).await;
    assert!(
        matches!(&unreadable, Error::Refused(why) if why.contains("expected i64")),
        "{unreadable}"
    );
    for timeout in [Duration::ZERO, Duration::MAX] {
        let refusal = ask(Ask::new("job", "x", 1).timeout(timeout)).await;
        assert!(matches!(&refusal, Error::Invalid(why) if why.contains("time-out")), "{refusal}");
    }
    let wrong_type = fleet.ask(Ask::<bool>::new("job", "x", 1)).await;
    assert!(matches!(wrong_type, Err(Error::UnreadableReply(_))), "{wrong_type:?}");
    assert_eq!(listed(&db.client().await).await, "", "no ask is set aside");
}

#[tokio::test]
async fn an_ask_that_timed_out_or_was_dropped_is_not_handed_out_and_is_swept() {
    let db = TestDb::new().await;
    let (sql, (a, tick)) = (db.client().await, Holder::of_x(db.url()).await);
    let brief = Ask::<()>::new("job", "x", 1).timeout(Duration::from_millis(200));
    assert!(matches!(a.fleet.ask(brief).await, Err(Error::NoAnswer { .. })));

    let dropped = a.fleet.addr().send(Ask::<()>::new("job", "x", 2).timeout(HOUR));
    eventually_eq("the mailbox", async || listed(&sql).await, "waiting 2").await;
    drop(dropped);
    eventually_eq("the mailbox", async || listed(&sql).await, "").await;

    // An asker that has died withdraws nothing, and collects nothing.
    let orphans = "SELECT FROM pgfleet._send_mail(9, '{job,job,job}', '{x,x,x}', '{3,4,5}', '{1,3600000000,3600000000}')";
    sql.batch_execute(orphans).await.unwrap();
    let (answered, taken) = (next(&tick).await, next(&tick).await);
    assert_eq!((*answered.body(), *taken.body()), (4, 5));
    answered.done().await.unwrap();

    let stored = "SELECT ARRAY[(SELECT count(*) FROM pgfleet.stored_mail), (SELECT count(*) FROM pgfleet.ask_reply)]";
    let an_hour_later = "UPDATE pgfleet.stored_mail SET deadline = deadline - interval '61 min';
                         UPDATE pgfleet.ask_reply SET deadline = deadline - interval '61 min'";
    sql.batch_execute(an_hour_later).await.unwrap();
    tidy(&sql).await;
    assert_eq!(value::<Vec<i64>>(&sql, stored).await, [2, 0]);
    assert_eq!(taken.done().await, Ok(()), "it was taken in time");
    sql.batch_execute(an_hour_later).await.unwrap();
    tidy(&sql).await;
    assert_eq!(value::<Vec<i64>>(&sql, stored).await, [0, 0]);
}

#[tokio::test]
async fn mail_works_by_polling_behind_a_pooler_in_transaction_mode() {
    let db = TestDb::new().await;
    let bouncer = PgBouncer::start(db.url()).await;
    let _holder = doubling(replica(bouncer.url(), "a", LONG).listen(false)).await;
    let sql = db.client().await;
    sql.batch_execute("UPDATE pgfleet.setting SET notify = false").await.unwrap();
    let caller = Fleet::builder(bouncer.url()).listen(false).start().await.unwrap();
    tell(&caller, -1).await;
    let replies = join_all((0..40).map(|body| caller.ask(Ask::<i64>::new("job", "x", body)))).await;
    assert_eq!(replies, Vec::from_iter((0..40).map(|body| Ok(2 * body))));
    assert_eq!(listed(&sql).await, "set_aside -1");
}
