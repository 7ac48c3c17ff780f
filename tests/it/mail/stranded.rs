//! Mail goes to slot 0, so these rows would have nobody to take it.

use pgfleet::inspect::{Check, State};
use pgfleet::{SetTarget, Target};

use super::{next, tell};
use crate::support::db::TestDb;
use crate::support::holder::Holder;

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
