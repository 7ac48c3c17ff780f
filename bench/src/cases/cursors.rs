//! What many cursors on one table cost while nothing is written to it.
//!
//! Each of 1,000 cursors filters one table by its own tenant. The table has an index on `xid`. Each cursor
//! delivers a row, three windows of 30 s pass with no insert, and each must then deliver another. The statements
//! and the CPU include the fleet's own.

use anyhow::Result;
use pgfleet::Declare;
use pgfleet::cursor::Cursor;
use tokio::time::sleep;

use crate::process::{Process, total, until};
use crate::replica::{KIND, Role};
use crate::report::{Figure, Report, Unit, count};
use crate::server::{Server, key};
use crate::size::Size;

const TABLE: &str = "
    CREATE TABLE event (
        id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        xid    xid8 NOT NULL DEFAULT pg_current_xact_id(),
        tenant bigint NOT NULL
    );
    CREATE INDEX ON event (xid)";

pub async fn run(size: &Size, report: &mut Report) -> Result<()> {
    let (cursors, server) = (size.mailboxes, Server::start(size).await?);
    server.client.batch_execute(TABLE).await?;
    let mut replicas = Process::replicas(server.url(), 3, &Role::Cursors).await?;
    let row = |tenant| {
        let cursor = Cursor::new("event").filter("tenant", tenant);
        Declare::new(KIND, key(tenant)).poll_rate(size.poll_rate).config(cursor)
    };
    server.declare(Declare::many((0..cursors).map(row))).await?;

    let insert = format!("INSERT INTO event (tenant) SELECT generate_series(0, {cursors} - 1)");
    let mut deliver_a_row_to_each = async |round| {
        server.client.batch_execute(&insert).await?;
        let delivered = async || Ok(total(&mut replicas, |c| c.handled).await? >= round * cursors);
        until("each cursor has delivered its row", delivered).await
    };
    deliver_a_row_to_each(1).await?;
    sleep(size.busy_window * 2).await;
    let windows = server.measure(size.repetitions, size.peer_window).await?;
    // A cursor that had stopped looking would cost nothing either.
    deliver_a_row_to_each(2).await?;

    report.detail("cursors", windows.statements)?;
    let name = format!("{} idle cursors on one table: statements a second", count(cursors));
    report.add(Figure::new(name, Unit::Plain, windows.calls).at_most(50.0))?;
    let cores = Figure::new("The same: Postgres cores", Unit::Plain, windows.cores);
    report.add(cores.at_most(0.03))
}
