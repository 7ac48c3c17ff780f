pub mod churn;
pub mod fence;
pub mod idle;
pub mod plans;
pub mod scale;
pub mod ticks;
