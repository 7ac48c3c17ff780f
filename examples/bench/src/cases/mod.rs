pub mod churn;
pub mod drain;
pub mod fence;
pub mod idle;
pub mod plans;
pub mod scale;
pub mod ticks;
pub mod wake;
