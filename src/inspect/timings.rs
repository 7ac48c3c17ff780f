//! What is slow and what is hot, from the summaries that replicas store about every ten seconds.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use super::{Inspector, json};
use crate::Error;

/// Which passes [`Inspector::top`] and [`Inspector::last_hour`] cover.
#[derive(Clone, Debug)]
#[must_use]
pub struct TopQuery {
    filter: Filter,
    since: Duration,
    limit: u32,
}

impl Default for TopQuery {
    fn default() -> Self {
        Self::new()
    }
}

impl TopQuery {
    /// All passes.
    pub fn new() -> Self {
        Self { filter: Filter::default(), since: Duration::from_secs(300), limit: 10 }
    }

    /// Only this kind.
    pub fn kind(mut self, kind: impl Into<String>) -> Self {
        self.filter = self.filter.and("kind = ?", Some(kind));
        self
    }

    /// Only replicas of this name.
    pub fn replica(mut self, name: impl Into<String>) -> Self {
        self.filter = self.filter.and("replica = ?", Some(name));
        self
    }

    /// How far back `top` looks: five minutes by default, and an hour at most.
    pub fn since(mut self, age: Duration) -> Self {
        self.since = age.min(Duration::from_secs(3600));
        self
    }

    /// How many rows each of the two rankings of `top` has at most: 10 by default.
    pub fn limit(mut self, rows: u32) -> Self {
        self.limit = rows;
        self
    }
}

/// The slowest and the costliest rows, and the load of each replica and kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Top {
    /// The database's time.
    #[serde(with = "json")]
    pub at: Timestamp,
    /// The time that the figures cover. It ends with the replicas' latest summaries, or now if they have
    /// stopped. It is zero if none was stored in the time that was asked for.
    #[serde(with = "json")]
    pub span: Duration,
    /// The rows with the longest passes, the longest first.
    pub slowest: Vec<RowTimings>,
    /// The rows that spent the most time on a thread, the most first.
    pub costliest: Vec<RowTimings>,
    /// The live replicas that have run rows in that time, the one with the busiest threads first.
    pub replicas: Vec<ReplicaTimings>,
    /// The kinds, in the same order. These include the passes of replicas that have since gone.
    pub kinds: Vec<KindTimings>,
}

/// Figures over some passes. A pass counts when it ends, and `threads` as it goes.
///
/// The durations are those of the work: of each firing of a schedule, batch of a cursor, and mail, and of
/// any other pass. Ticks that found no firing, batch or mail, and the passes of long-running kinds, are not timed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Timings {
    /// How many passes ended in a second.
    pub passes_per_second: f64,
    /// How many passes and constructors failed in all.
    pub failures: u64,
    /// How many rows were claimed in all.
    pub claims: u64,
    /// How many threads they kept busy, on average. Time spent awaiting does not count.
    pub threads: f64,
    /// How many firings, batches, mails and other passes were timed.
    pub timed: u64,
    /// How many of those were under way at once, on average.
    pub concurrency: f64,
    /// How long one took, on average.
    #[serde(with = "json")]
    pub mean_duration: Duration,
    /// The most that one took.
    #[serde(with = "json")]
    pub max_duration: Duration,
    /// How long after its time a pass began, on average.
    #[serde(with = "json")]
    pub mean_lateness: Duration,
    /// The most that one was late.
    #[serde(with = "json")]
    pub max_lateness: Duration,
}

/// One replica's passes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ReplicaTimings {
    /// Its lease.
    pub id: i64,
    /// Its name.
    pub name: String,
    /// How many rows it held at its last summary.
    pub instances: u64,
    /// The figures.
    pub timings: Timings,
}

/// One kind's passes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KindTimings {
    /// The kind.
    pub kind: String,
    /// How many of its rows the live replicas held at their last summaries.
    pub instances: u64,
    /// The figures.
    pub timings: Timings,
}

/// One row's passes, as far as it was among the ten slowest or costliest of its kind on its holder.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RowTimings {
    /// Its kind.
    pub kind: String,
    /// Its key.
    pub key: String,
    /// The replica that it last ran on.
    pub replica: String,
    /// How many passes were counted.
    pub passes: u64,
    /// How many firings, batches, mails and other passes were [timed](Timings).
    pub timed: u64,
    /// How long one took, on average.
    #[serde(with = "json")]
    pub mean_duration: Duration,
    /// The most that one took.
    #[serde(with = "json")]
    pub max_duration: Duration,
    /// How many threads it kept busy, on average.
    pub threads: f64,
}

/// One minute's passes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Minute {
    /// When the minute ended.
    #[serde(with = "json")]
    pub until: Timestamp,
    /// The figures.
    pub timings: Timings,
}

/// A replica stores a summary every ten seconds at most. One whose last is older than this has stopped.
const REPORTS_SINCE: &str = "now() - interval '12 seconds'";

/// SQL for the [`Timings`] of a group of the view `activity` that spans `seconds`. Each entry counts
/// with `rate_share` in the rates, and with `share` in the rest.
fn timings(seconds: &str, rate_share: &str, share: &str) -> String {
    let rate = |amount| format!("sum({amount} * {rate_share}) / greatest({seconds}, 0.001)");
    let [passes, threads, concurrency] =
        ["passes", "date_part('epoch', thread_time)", "date_part('epoch', total_duration)"]
            .map(rate);
    let [failures, claims, timed] = ["failures", "claims", "timed"]
        .map(|count| format!("round(sum({count} * {share}))::bigint"));
    let mean = |total, count| {
        format!(
            "coalesce(sum(date_part('epoch', {total}) * {share}) / nullif(sum({count} * {share}), 0), 0)"
        )
    };
    let (duration, lateness) = (mean("total_duration", "timed"), mean("total_lateness", "passes"));
    format!(
        "json_build_object(
             'passes_per_second', {passes}, 'threads', {threads}, 'concurrency', {concurrency},
             'failures', {failures}, 'claims', {claims}, 'timed', {timed},
             'mean_duration', {duration}, 'max_duration', date_part('epoch', max(max_duration)),
             'mean_lateness', {lateness}, 'max_lateness', date_part('epoch', max(max_lateness))
         ) AS timings"
    )
}

impl Inspector {
    /// What has been slow or hot lately.
    pub async fn top(&self, query: &TopQuery) -> Result<Top, Error> {
        let TopQuery { filter, since, limit } = query;
        let schema = &self.db.schema;
        let from = format!("now() - interval '{} seconds'", since.as_secs_f64());
        let chosen = format!("{filter} AND at > {from}");
        let own_end = format!("CASE WHEN max(at) > {REPORTS_SINCE} THEN max(at) ELSE now() END");
        let of_replica =
            timings(&format!("date_part('epoch', {own_end} - min(at - span))"), "1", "1");
        let of_kind = timings("(TABLE covered)", "share", "1");
        let [slowest, costliest] = ["max_duration", "threads"].map(|score| {
            format!(
                "ARRAY(SELECT row_to_json(r) FROM (
                     SELECT *, (SELECT replica FROM summaries WHERE replica_id = last_holder LIMIT 1)
                     FROM (SELECT * FROM ranked WHERE {score} > 0 ORDER BY {score} DESC, kind, key LIMIT {limit}) first) r)"
            )
        });
        // A kind's rates cover the time that all replicas have reported on, as each reports at its own moments.
        let sql = format!(
            "WITH summaries AS MATERIALIZED (
                 SELECT *, replica_id IN (SELECT id FROM {schema}.replica WHERE state <> 'expired') AS is_live,
                        at = max(at) OVER (PARTITION BY replica_id) AS is_last
                 FROM {schema}.activity WHERE {chosen}
             ), bounds AS (
                 SELECT least(greatest(min(at - span), {from}), min(at - span) FILTER (WHERE is_last AND at > {REPORTS_SINCE})) AS first,
                        coalesce(min(at) FILTER (WHERE is_last AND at > {REPORTS_SINCE}), now()) AS last
                 FROM summaries HAVING count(*) > 0
             ), covered AS (
                 SELECT coalesce((SELECT date_part('epoch', last - first) FROM bounds), 0)
             ), recent AS MATERIALIZED (
                 SELECT summaries.*, greatest(date_part('epoch', least(at, last) - greatest(at - span, first)), 0)
                                     / greatest(date_part('epoch', span), 0.001) AS share
                 FROM summaries, bounds
             ), ranked AS MATERIALIZED (
                 SELECT kind, key, (max(ARRAY[date_part('epoch', at)::bigint, replica_id]))[2] AS last_holder,
                        sum(passes) AS passes, sum(timed) AS timed,
                        date_part('epoch', sum(total_duration)) / greatest(sum(timed), 1) AS mean_duration,
                        date_part('epoch', max(max_duration)) AS max_duration,
                        date_part('epoch', sum(thread_time))
                            / greatest((TABLE covered), date_part('epoch', max(at) - min(at - span)), 0.001) AS threads
                 FROM {schema}.row_activity WHERE {chosen} GROUP BY kind, key
             )
             SELECT now() AS at, (TABLE covered) AS span,
                    {slowest} AS slowest, {costliest} AS costliest,
                    ARRAY(SELECT row_to_json(r)
                          FROM (SELECT replica_id AS id, replica AS name, sum(instances) FILTER (WHERE is_last) AS instances, {of_replica}
                                FROM recent WHERE is_live GROUP BY 1, 2) r
                          ORDER BY (timings ->> 'threads')::float8 DESC, name) AS replicas,
                    ARRAY(SELECT row_to_json(k)
                          FROM (SELECT kind, coalesce(sum(instances) FILTER (WHERE is_last AND is_live), 0) AS instances, {of_kind}
                                FROM recent GROUP BY 1) k
                          ORDER BY (timings ->> 'threads')::float8 DESC, kind) AS kinds"
        );
        self.db.select(&sql, filter).await?.parse_one()
    }

    /// The last hour, minute by minute and oldest first. A minute in which no replica ran rows is
    /// left out. Of the query, only the filters apply.
    pub async fn last_hour(&self, query: &TopQuery) -> Result<Vec<Minute>, Error> {
        let (schema, filter) = (&self.db.schema, &query.filter);
        let timings = timings(
            "least(date_part('epoch', until - (SELECT first FROM bounds)), 60)",
            "share",
            "share",
        );
        // The minutes are counted back from the last moment that every replica has reported on, so the
        // latest is whole. A summary that spans two minutes is shared between them.
        let sql = format!(
            "WITH recent AS MATERIALIZED (
                 SELECT at, span, replica_id, sum(passes)::float8 AS passes, sum(failures)::float8 AS failures, sum(claims)::float8 AS claims,
                        sum(timed)::float8 AS timed,
                        sum(total_duration) AS total_duration, sum(thread_time) AS thread_time, sum(total_lateness) AS total_lateness,
                        max(max_duration) AS max_duration, max(max_lateness) AS max_lateness
                 FROM {schema}.activity WHERE {filter} AND at > now() - interval '61 minutes' AND span > '0' GROUP BY 1, 2, 3
             ), bounds AS (
                 SELECT (SELECT min(at - span) FROM recent) AS first, coalesce(min(at), now()) AS last
                 FROM (SELECT max(at) AS at FROM recent WHERE at > {REPORTS_SINCE} GROUP BY replica_id) latest
             )
             SELECT until, {timings}
             FROM recent,
             LATERAL (SELECT date_bin('1 minute', at - span, last) + step AS until, last
                      FROM bounds, (VALUES (interval '1 minute'), ('2 minutes')) steps (step)) minute,
             LATERAL (SELECT date_part('epoch', least(at, until) - greatest(at - span, until - interval '1 minute'))
                             / date_part('epoch', span) AS share) overlap
             WHERE share > 0 AND until <= last AND until > last - interval '1 hour'
             GROUP BY until ORDER BY until"
        );
        self.db.select(&sql, filter).await?.parse()
    }
}
