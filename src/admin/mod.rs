//! What the `pgfleet` command and the dashboard share. It is not public API, and changes without notice.

mod actions;
pub mod text;

pub use self::actions::Actions;
pub use crate::inspect::database::{Answer, Views};
pub use crate::inspect::filter::Filter;

/// `pgfleet migrate --drain`: asks the replicas of an older version to drain, and migrates once they
/// hold nothing.
#[cfg(feature = "cli")]
pub async fn drain_and_migrate(fleet: crate::Builder) -> Result<(), crate::Error> {
    use crate::pg::lane::ConnectionSource;
    use crate::schema::migrate::prepare;
    use crate::schema::script::OlderReplicas;

    let (plan, _) = fleet.plan()?;
    prepare(&ConnectionSource::new(plan.connector), &plan.schema, Some(OlderReplicas::Drain)).await
}
