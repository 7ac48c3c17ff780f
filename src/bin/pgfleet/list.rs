//! The commands that list records. They print page by page, so a long listing takes little memory.

use pgfleet::inspect::{
    Checkpoint, ClaimEvent, Cursor, Instance, Query, Replica, Row, RowRecord, Run,
};

use crate::args::{History, Instances, Limit, Listing, Replicas, Runs, Workers};
use crate::context::Context;
use crate::failure::Failure;
use crate::records::Tabular;
use crate::screen::{self, Screen};
use crate::table::Layout;
use crate::text::{Since, escape_json};

/// How many lines a table on a terminal has, unless `--limit` says otherwise.
const SCREENFUL: u32 = 100;

/// The most records that are read at once. A table's columns are as wide as its first page needs.
const LARGEST_PAGE: u32 = 1000;

/// Later pages are sized to print about this many bytes, as one config can have a megabyte.
const PAGE_BYTES: usize = 4 << 20;

/// Applies a filter if its flag was given.
pub fn given<Q, T>(query: Q, value: Option<T>, filter: impl FnOnce(Q, T) -> Q) -> Q {
    match value {
        Some(value) => filter(query, value),
        None => query,
    }
}

pub fn narrowed<R: RowRecord>(query: Query<R>, listing: &Listing) -> Query<R> {
    let query = given(query, listing.kind.as_ref(), Query::kind);
    let query = given(query, listing.key.as_ref(), Query::key);
    given(query, listing.key_prefix.as_ref(), Query::key_prefix)
}

pub async fn workers(db: &Context, args: Workers) -> Result<(), Failure> {
    let mut query = Query::<Row>::new().states(args.state).wait_reasons(args.wait_reason);
    query = given(query, args.scope, Query::<Row>::scope);
    query = given(query, args.replica, Query::<Row>::replica);
    if args.stuck {
        query = query.stuck();
    }
    if args.problems {
        query = query.problems();
    }
    if args.listing.json {
        query = query.with_config();
    }
    print(db, narrowed(query, &args.listing), &args.listing).await
}

pub async fn replicas(db: &Context, args: Replicas) -> Result<(), Failure> {
    let query = given(Query::<Replica>::new().states(args.state), args.kind, Query::runs_kind);
    let query = given(query, args.scope, Query::<Replica>::scope);
    Printer::new(Some(Limit::All), args.json).print(db, query).await
}

pub async fn instances(db: &Context, args: Instances) -> Result<(), Failure> {
    let query = given(Query::new(), args.replica, Query::<Instance>::replica);
    print(db, narrowed(query, &args.listing), &args.listing).await
}

pub async fn runs(db: &Context, args: Runs) -> Result<(), Failure> {
    let names_a_key = args.row_key.is_some() || args.listing.key.is_some();
    let mut query = narrowed(Query::<Run>::new().outcomes(args.outcome), &args.listing);
    query = given(given(query, args.row_kind, Query::kind), args.row_key, Query::key);
    query = given(query, args.replica, Query::<Run>::replica);
    query = given(query, args.since, |query, since| match since {
        Since::Age(age) => query.since(age),
        Since::Time(time) => query.not_before(time),
    });
    let mut printer = Printer::new(args.listing.limit, args.listing.json);
    // An error's end is often what tells it from the one before.
    if names_a_key {
        printer.screen = printer.screen.uncut();
    }
    printer.print_latest(db, query.clone(), query.latest_first()).await
}

pub async fn checkpoints(db: &Context, args: Listing) -> Result<(), Failure> {
    print(db, narrowed(Query::<Checkpoint>::new().with_value(), &args), &args).await
}

pub async fn cursors(db: &Context, args: Listing) -> Result<(), Failure> {
    print(db, narrowed(Query::<Cursor>::new(), &args), &args).await
}

pub async fn history(db: &Context, args: History) -> Result<(), Failure> {
    let mut query = narrowed(Query::<ClaimEvent>::new().events(args.event), &args.listing);
    query = given(query, args.replica, Query::<ClaimEvent>::replica);
    query = given(query, args.since, |query, since| match since {
        Since::Age(age) => query.since(age),
        Since::Time(time) => query.not_before(time),
    });
    let printer = Printer::new(args.listing.limit, args.listing.json);
    printer.print_latest(db, query.clone().oldest_first(), query).await
}

pub async fn print<R: Tabular>(
    db: &Context,
    query: Query<R>,
    listing: &Listing,
) -> Result<(), Failure> {
    Printer::new(listing.limit, listing.json).print(db, query).await
}

pub struct Printer {
    screen: Screen,
    json: bool,
    most: Option<u32>,
    shown: u64,
    layout: Option<Layout>,
}

impl Printer {
    pub fn new(limit: Option<Limit>, json: bool) -> Self {
        let screen = Screen::detect();
        // A script must never get less than it asked for.
        let most = match limit {
            Some(Limit::AtMost(most)) => Some(most),
            None if screen.is_terminal && !json => Some(SCREENFUL),
            _ => None,
        };
        Self { screen, json, most, shown: 0, layout: None }
    }

    pub async fn print<R: Tabular>(
        mut self,
        db: &Context,
        mut query: Query<R>,
    ) -> Result<(), Failure> {
        let mut size = if self.json { SCREENFUL } else { LARGEST_PAGE };
        loop {
            let left = self.most.map_or(u32::MAX, |most| most - self.shown as u32);
            let page = db.inspector.list(&query.clone().limit(size.min(left))).await?;
            let next = page.next.as_ref().filter(|_| page.items.len() < left as usize);
            let text = self.render(&page.items, page.at, next.is_some());
            if !screen::offer(&text)? {
                return Ok(());
            }
            let Some(next) = next else { return self.finish(page.next.is_some()) };
            query = query.after(next.clone());
            size = (page.items.len() * PAGE_BYTES / text.len().max(1))
                .clamp(10, LARGEST_PAGE as usize) as u32;
        }
    }

    /// With a limit it prints the latest, in the order of time. With none it prints `all`.
    async fn print_latest<R: Tabular>(
        mut self,
        db: &Context,
        all: Query<R>,
        latest_first: Query<R>,
    ) -> Result<(), Failure> {
        let Some(most) = self.most else { return self.print(db, all).await };
        let mut latest = db.inspector.list(&latest_first.clone().limit(most)).await?;
        while let (Some(next), left @ 1..) = (&latest.next, most - latest.items.len() as u32) {
            let older =
                db.inspector.list(&latest_first.clone().after(next.clone()).limit(left)).await?;
            latest.items.extend(older.items);
            latest.next = older.next;
        }
        latest.items.reverse();
        screen::print(&self.render(&latest.items, latest.at, false))?;
        self.finish(latest.next.is_some())
    }

    fn render<R: Tabular>(
        &mut self,
        records: &[R],
        now: jiff::Timestamp,
        more_follow: bool,
    ) -> String {
        let is_first = self.shown == 0;
        self.shown += records.len() as u64;
        if records.is_empty() {
            return String::new();
        }
        if self.json {
            let object = |record| escape_json(&serde_json::to_string(record).unwrap_or_default());
            let objects = records.iter().map(object).collect::<Vec<_>>().join(",\n ");
            return format!("{}{objects}", if is_first { "[" } else { ",\n " });
        }
        let table = R::table(records, now);
        let layout = self.layout.get_or_insert_with(|| table.layout(more_follow));
        let lines = table.lines_in(layout).skip(usize::from(!is_first));
        match records {
            // Asking for one row is the way to read all of its error.
            [only] if is_first => self.screen.uncut().render(lines.chain(only.footnote(now))),
            _ => self.screen.render(lines),
        }
    }

    fn finish(self, is_cut_short: bool) -> Result<(), Failure> {
        match (self.json, self.shown) {
            (true, 0) => return screen::print("[]\n"),
            (true, _) => return screen::print("]\n"),
            (false, 0) => screen::note("nothing matches"),
            (false, shown) if is_cut_short => {
                screen::note(&format!("there are more than these {shown}; see --limit"));
            }
            (false, _) => {}
        }
        Ok(())
    }
}
