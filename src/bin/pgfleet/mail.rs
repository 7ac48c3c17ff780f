//! The commands that send mail, list it, and deal with what was set aside.

use std::time::Duration;

use clap::{Args, Subcommand};
use jiff::Timestamp;
use pgfleet::inspect::{Mail, MailState, Query};
use pgfleet::tokio_postgres::types::Type;
use pgfleet::{Ask, CancelTimer, Error};
use serde_json::value::RawValue;

use crate::args::{self, Listing, one_of};
use crate::context::{Context, Filter};
use crate::failure::Failure;
use crate::screen::{self, note, say};
use crate::text::{count, escape_json, parse_duration, parse_time};
use crate::{list, not_running};

#[derive(Args)]
pub struct Message {
    /// The row's kind
    kind: String,
    /// The row's key
    key: String,
    /// The body as JSON, such as '"Close"' or '{"SetLevel": 40}', or - to read it from standard input
    #[arg(value_name = "JSON", allow_negative_numbers = true)]
    body: String,
    /// Makes it safe to send again: the row takes only the first message with this key
    #[arg(long, value_name = "TEXT")]
    idempotency_key: Option<String>,
}

#[derive(Args)]
pub struct Tell {
    #[command(flatten)]
    message: Message,
    /// Deliver it at this time, as in 2027-03-02T03:04:05Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    at: Option<Timestamp>,
    /// Deliver it after this long, as in 30s or 14d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, conflicts_with = "at")]
    after: Option<Duration>,
    /// Give it a name. It replaces the row's timer of that name
    #[arg(long, value_name = "NAME")]
    timer: Option<String>,
}

#[derive(Args)]
pub struct Timer {
    /// The row's kind
    kind: String,
    /// The row's key
    key: String,
    /// The timer's name, as in `pgfleet mail list`
    timer: String,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the mail that is waiting, delayed or set aside, by row
    List {
        #[command(flatten)]
        listing: Listing,
        /// Only mail in this state
        #[arg(long, value_parser = one_of(MailState::ALL, MailState::as_str))]
        state: Option<MailState>,
        /// Show the bodies too. They may be large, and may hold secrets
        #[arg(long)]
        bodies: bool,
    },
    /// Set aside waiting mail, or the table row that a cursor fails on, so that the rest goes on
    SetAside {
        /// The row's kind
        kind: String,
        /// The row's key
        key: String,
        /// The id that the row's error names
        #[arg(allow_negative_numbers = true)]
        id: i64,
    },
    /// Put set-aside mail back in its mailbox, or try again what has killed replicas
    #[command(override_usage = "pgfleet mail resend [OPTIONS] <KIND> <KEY> <ID | --all>")]
    Resend(Chosen),
    /// Delete set-aside mail, or by its id, mail that is waiting or delayed
    #[command(override_usage = "pgfleet mail drop [OPTIONS] <KIND> <KEY> <ID | --all>")]
    Drop(Chosen),
}

#[derive(Args)]
pub struct Chosen {
    /// The row's kind
    kind: String,
    /// The row's key
    key: String,
    /// The mail's id, as in `pgfleet mail list`
    #[arg(required_unless_present = "all")]
    id: Option<i64>,
    /// All of the row's set-aside mail, in place of an id. It takes 10,000 at a time, and says if any are left
    #[arg(long, conflicts_with = "id")]
    all: bool,
}

/// Prints the mail's id.
pub async fn tell(db: &Context, Tell { message, at, after, timer }: Tell) -> Result<(), Failure> {
    let Message { kind, key, body, idempotency_key } = message;
    let body = args::json("the body", body)?;
    let due = "coalesce($4::timestamptz, pg_catalog.now() + pg_catalog.make_interval(secs => $5))";
    let sql = format!("SELECT {}.tell($1, $2, $3::jsonb, {due}, $6, $7)", db.schema);
    let params = [
        (&kind as _, Type::TEXT),
        (&key as _, Type::TEXT),
        (&body.get() as _, Type::TEXT),
        (&at.map(|time| time.to_string()) as _, Type::TEXT),
        (&after.map(|delay| delay.as_secs_f64()) as _, Type::FLOAT8),
        (&timer as _, Type::TEXT),
        (&idempotency_key as _, Type::TEXT),
    ];
    let send = async |client: &pgfleet::tokio_postgres::Client| {
        Ok(client.query_typed_one(&sql, &params).await?.try_get::<_, i64>(0)?)
    };
    say(&db.transaction(send).await?.to_string())?;
    not_running::explain(db, &kind, Some(&key)).await;
    Ok(())
}

pub async fn cancel_timer(db: &Context, Timer { kind, key, timer }: Timer) -> Result<(), Failure> {
    match db.actions().send(CancelTimer::new(kind, key, &timer)).await? {
        0 => Err(Failure::No(format!(
            "the row has no timer {timer:?}; `pgfleet mail list` shows those that it has"
        ))),
        _ => say("cancelled 1 timer"),
    }
}

/// Prints the reply, and nothing else.
pub async fn ask(db: &Context, message: Message) -> Result<(), Failure> {
    let Message { kind, key, body, idempotency_key } = message;
    let ask = Ask::new(kind, key, args::json("the body", body)?).timeout(db.timeout);
    let ask = idempotency_key.into_iter().fold(ask, Ask::idempotency_key);
    // Ending in order withdraws the ask.
    let reply: Result<Box<RawValue>, Error> = tokio::select! {
        reply = db.fleet.ask(ask) => reply,
        Ok(()) = tokio::signal::ctrl_c() => {
            return Err(Failure::CouldNot("interrupted; the ask may have taken effect".into()));
        }
    };
    screen::print(&(escape_json(reply?.get()) + "\n"))
}

pub async fn run(db: &Context, command: Command) -> Result<(), Failure> {
    match command {
        Command::List { listing, state, bodies } => {
            let query = list::narrowed(Query::<Mail>::new().states(state), &listing);
            list::print(db, if bodies { query.with_body() } else { query }, &listing).await
        }
        Command::SetAside { kind, key, id } => {
            let chosen = Chosen { kind, key, id: Some(id), all: false };
            change(db, &chosen, "set_aside_mail", "set aside").await
        }
        Command::Resend(chosen) => change(db, &chosen, "resend_mail", "sent again").await,
        Command::Drop(chosen) => change(db, &chosen, "drop_mail", "dropped").await,
    }
}

async fn change(db: &Context, chosen: &Chosen, function: &str, done: &str) -> Result<(), Failure> {
    let Chosen { kind, key, id, .. } = chosen;
    let places = if id.is_some() { "$1, $2, $3" } else { "$1, $2" };
    let sql = format!("SELECT {}.{function}({places})", db.schema);
    let mut params = vec![(kind as _, Type::TEXT), (key as _, Type::TEXT)];
    params.extend(id.as_ref().map(|id| (id as _, Type::INT8)));
    let call = async |client: &pgfleet::tokio_postgres::Client| {
        Ok(client.query_typed_one(&sql, &params).await?.try_get::<_, i64>(0)?)
    };
    let changed = db.transaction(call).await?;
    if let (Some(id), 0) = (id, changed) {
        return Err(Failure::No(format!(
            "the row has no mail {id} that can be {done}; `pgfleet mail list` shows its mail and whether it is set aside"
        )));
    }
    say(&format!("{done}: {}", count(changed.unsigned_abs(), "message")))?;
    if id.is_none() {
        // One call changes a mailbox's worth at most.
        let filter = Filter::row(Some(kind), Some(key)).and_always("state = 'set_aside'");
        if let Ok(left @ 1..) = db.sql.count("mail", &filter).await {
            note(&format!("the row now has {} set aside", count(left, "message")));
        }
    }
    Ok(())
}
