//! Mail goes to slot 0, so these rows would have nobody to take it.

use pgfleet::inspect::{Check, State};
use pgfleet::{Ask, Declare, SetTarget, Target};

use super::{next, tell};
use crate::support::db::TestDb;
use crate::support::fleet::{LONG, replica};
use crate::support::holder::Holder;

#[tokio::test]
async fn the_last_holder_of_a_row_moves_to_slot_0_and_its_checkpoint() {
    let db = TestDb::new().await;
    let mut a = Holder::start(replica(db.url(), "a", LONG)).await;
    a.fleet.send(Declare::new("job", "x").target(2)).await.unwrap();
    let first = a.tick().await;
    let mut b = Holder::start(replica(db.url(), "b", LONG)).await;
    for tick in [first, b.tick().await] {
        let tx = tick.transaction().await.unwrap();
        tx.save_checkpoint(&tick.slot()).await.unwrap();
        tx.commit().await.unwrap();
    }
    a.fleet.shutdown().await.unwrap();

    let fleet = b.fleet.clone();
    let (reply, ()) = tokio::join!(fleet.ask::<i64>(Ask::new("job", "x", 1)), async {
        let moved = b.tick().await;
        assert_eq!((moved.slot(), moved.checkpoint().await.unwrap()), (Some(0), Some(0)));
        next(&moved).await.reply(2).await.unwrap();
    });
    assert_eq!(reply, Ok(2));
    let joined = Holder::start(replica(db.url(), "c", LONG)).await.tick().await;
    assert_eq!((joined.slot(), joined.checkpoint().await.unwrap()), (Some(1), Some(1)));
}

#[tokio::test]
async fn a_row_with_mail_and_no_limit_is_a_problem_until_it_has_a_target() {
    let db = TestDb::new().await;
    let (mut a, _) = Holder::of_x(db.url()).await;
    tell(&a.fleet, 1).await;
    a.fleet.send(SetTarget::new("job", "x", Target::NoLimit)).await.unwrap();
    assert_eq!(a.tick().await.slot(), None);
    let overview = a.fleet.inspect().overview(&Check::new()).await.unwrap();
    assert_eq!((overview.problem_rows, overview.kinds[0].failing), (1, 1));
    let row = &overview.problems[0];
    assert_eq!(row.state, State::Failing);
    assert!(row.last_error.as_ref().unwrap().contains("give it a target"), "{row:?}");

    a.fleet.send(SetTarget::new("job", "x", 1)).await.unwrap();
    assert_eq!(*next(&a.tick().await).await.body(), 1);
    assert_eq!(a.fleet.inspect().overview(&Check::new()).await.unwrap().problem_rows, 0);
}
