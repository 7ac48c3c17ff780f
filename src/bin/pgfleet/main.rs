//! The `pgfleet` command. It reads through `pgfleet::inspect`, and changes things only through the
//! library's public API and public SQL.

mod args;
mod change;
mod checkpoint;
mod context;
mod cursor;
mod failure;
mod limits;
mod list;
mod log;
mod mail;
mod not_running;
mod records;
mod retired;
#[cfg(feature = "schedule")]
mod schedule;
mod screen;
mod status;
mod table;
mod top;
mod ui;
mod watch;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use pgfleet::admin::text;

use crate::args::{Cli, Command};
use crate::context::Context;
use crate::failure::Failure;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Cli::try_parse() {
        Ok(cli) => run(cli).await,
        Err(error) if error.use_stderr() => Err(Failure::Arguments(error)),
        Err(help) => screen::written(help.print()).map(drop),
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    let _ = std::io::stderr().write_all(failure.report().as_bytes());
    failure.exit_code()
}

async fn run(Cli { connection, command }: Cli) -> Result<(), Failure> {
    if let Command::Migrate { print: true, from, .. } = command {
        return screen::print(&pgfleet::migration_sql_from(&connection.schema, from)?);
    }
    log::show();
    let db = Context::open(&connection, &command).await?;
    let outcome = match command {
        Command::Status(args) => status::status(&db, args).await,
        Command::Check(args) => status::check(&db, args).await,
        Command::Top(args) => top::top(&db, args).await,
        Command::Runs(args) => list::runs(&db, args).await,
        Command::Ui(args) => ui::serve(&db, args).await,
        Command::Workers(args) => list::workers(&db, args).await,
        Command::Retired(args) => retired::list(&db, args).await,
        Command::Replicas(args) => list::replicas(&db, args).await,
        Command::Instances(args) => list::instances(&db, args).await,
        Command::History(args) => list::history(&db, args).await,
        Command::Checkpoints(args) => list::checkpoints(&db, args).await,
        Command::Cursors(args) => list::cursors(&db, args).await,
        Command::Limits(args) => limits::list(&db, args).await,
        Command::Limit(command) => limits::run(&db, command).await,
        Command::Declare(args) => change::declare(&db, args).await,
        Command::Retire { rows } => change::retire(&db, rows).await,
        Command::Remove { rows, confirm } => change::remove(&db, rows, confirm).await,
        Command::Suspend { rows, reason, wait } => change::suspend(&db, rows, reason, wait).await,
        Command::Resume { rows, reason } => change::resume(&db, rows, reason).await,
        Command::Wake { rows } => change::wake(&db, rows).await,
        Command::Fire { rows, idempotency_key } => change::fire(&db, rows, idempotency_key).await,
        Command::WithdrawFirings { rows } => change::withdraw(&db, rows).await,
        Command::Tell(message) => mail::tell(&db, message).await,
        Command::CancelTimer(timer) => mail::cancel_timer(&db, timer).await,
        Command::Ask(message) => mail::ask(&db, message).await,
        Command::Mail(command) => mail::run(&db, command).await,
        Command::Move(args) => change::move_row(&db, args).await,
        Command::Reshard(args) => cursor::reshard(&db, args).await,
        Command::Rewind(args) => cursor::rewind(&db, args).await,
        Command::Drain { replica, wait } => change::drain(&db, &replica, wait).await,
        Command::Checkpoint(command) => checkpoint::run(&db, command).await,
        Command::Migrate { .. } => {
            let outcome = if db.was_behind { "was migrated" } else { "is up to date" };
            screen::say(&format!("schema {:?} {outcome}", connection.schema))
        }
    };
    db.close().await;
    outcome
}
