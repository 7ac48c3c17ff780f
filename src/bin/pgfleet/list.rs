//! The commands that list a view.

use crate::args::{History, Instances, Limit, Listing, Replicas, Workers};
use crate::database::{Database, Filter};
use crate::failure::Failure;
use crate::records::{Checkpoint, Event, Instance, Record, Replica, Worker};
use crate::screen::{self, Line, Screen};
use crate::text::escape_json;

/// How many lines a table on a terminal has, unless `--limit` says otherwise.
const SCREENFUL: u32 = 100;

pub async fn workers(db: &Database, args: Workers) -> Result<(), Failure> {
    let filter = (filter(&args.listing).among("state", &args.state))
        .among("wait_reason", &args.wait_reason)
        .within(args.scope.as_ref())
        .and("? = ANY (holders)", args.replica);
    list::<Worker>(db, filter, Order::By("kind, key"), args.listing.limit, args.listing.json).await
}

pub async fn replicas(db: &Database, args: Replicas) -> Result<(), Failure> {
    let filter = (Filter::default().and("? = ANY (kinds)", args.kind))
        .among("state", &args.state)
        .within(args.scope.as_ref());
    list::<Replica>(db, filter, Order::By("name, id"), Some(Limit::All), args.json).await
}

pub async fn instances(db: &Database, args: Instances) -> Result<(), Failure> {
    let filter = filter(&args.listing).and("replica = ?", args.replica);
    let order = Order::By("kind, key, slot, token");
    list::<Instance>(db, filter, order, args.listing.limit, args.listing.json).await
}

pub async fn history(db: &Database, args: History) -> Result<(), Failure> {
    let since = args.since.map(|since| format!("{} milliseconds", since.as_millis()));
    let filter = (filter(&args.listing).and("replica = ?", args.replica))
        .among("event", &args.event)
        .and("at >= now() - ?::interval", since);
    list::<Event>(db, filter, Order::Latest, args.listing.limit, args.listing.json).await
}

pub async fn checkpoints(db: &Database, args: Listing) -> Result<(), Failure> {
    list::<Checkpoint>(db, filter(&args), Order::By("kind, key, slot"), args.limit, args.json).await
}

pub fn filter(listing: &Listing) -> Filter {
    Filter::row(listing.kind.as_ref(), listing.key.as_ref())
        .and("starts_with(key, ?)", listing.key_prefix.as_ref())
}

enum Order {
    By(&'static str),
    /// In the order of time, where a limit keeps the latest.
    Latest,
}

async fn list<R: Record>(
    db: &Database,
    filter: Filter,
    order: Order,
    limit: Option<Limit>,
    json: bool,
) -> Result<(), Failure> {
    let screen = Screen::detect();
    let most = most(limit, json, screen);
    let sql = format!(
        "SELECT {}{}{} FROM {}.{} WHERE {filter} ORDER BY {} LIMIT {}",
        R::COLUMNS,
        R::LISTING_ONLY,
        if json { R::JSON_ONLY.to_owned() } else { R::table_only(&db.schema) },
        db.schema,
        R::VIEW,
        match order {
            Order::By(columns) => columns,
            Order::Latest => "at DESC, token DESC",
        },
        most.map_or("ALL".into(), |most| (u64::from(most) + 1).to_string()),
    );
    let mut answer = db.select(&sql, &filter).await?;
    let found = answer.objects.len();
    answer.objects.truncate(most.map_or(found, |most| most as usize));
    if let Order::Latest = order {
        answer.objects.reverse();
    }

    if json {
        let objects: Vec<_> = answer.objects.iter().map(|object| escape_json(object)).collect();
        return screen::print(&format!("[{}]\n", objects.join(",\n ")));
    }
    print_table(screen, R::table(&answer.parse()?, answer.now), answer.objects.len(), found)
}

/// How many entries to show. A script must never get less than it asked for.
pub fn most(limit: Option<Limit>, json: bool, screen: Screen) -> Option<u32> {
    match limit {
        Some(Limit::AtMost(most)) => Some(most),
        None if screen.is_terminal && !json => Some(SCREENFUL),
        _ => None,
    }
}

pub fn print_table(
    screen: Screen,
    table: Vec<Line>,
    shown: usize,
    found: usize,
) -> Result<(), Failure> {
    match shown {
        0 => screen::note("nothing matches"),
        _ => {
            // Asking for one row is the way to read all of its error.
            let screen = if shown == 1 { screen.uncut() } else { screen };
            screen::print(&screen.render(table))?;
            if shown < found {
                screen::note(&format!("there are more than these {shown}; see --limit"));
            }
        }
    }
    Ok(())
}
