//! The overview, which answers "is anything wrong?".

use maud::{Markup, html};

use super::parts::{
    self, DURATIONS_OVER, RATES_OVER, ago, capitalized, card, covered, empty, replica_link,
    row_link, table,
};
use super::{Page, charts, replicas, verdict};
use crate::Error;
use crate::admin::text::{self as text, counted, escape, number};
use crate::inspect::{
    Check, ClaimChange, Handoff, Inspector, Level, Minute, Overview, Query, RetiredRow, State, Top,
    TopQuery,
};
use crate::ui::action::FormToken;
use crate::ui::place::Search;

pub struct OverviewPage {
    overview: Overview,
    /// Only looked for if there is no other row.
    has_retired_rows: bool,
    rates: Top,
    durations: Top,
    minutes: Vec<Minute>,
    handoffs: Vec<Handoff>,
}

impl OverviewPage {
    pub async fn read(inspector: &Inspector) -> Result<Self, Error> {
        let of_rows = async {
            let overview = inspector.overview(&Check::new()).await?;
            let retired = async || inspector.list(&Query::<RetiredRow>::new().limit(1)).await;
            let has_retired_rows =
                overview.rows == 0 && retired().await.is_ok_and(|page| !page.items.is_empty());
            Ok::<_, Error>((overview, has_retired_rows, inspector.handoffs(6).await?))
        };
        let of_timings = async {
            let rates = inspector.top(&TopQuery::new().since(RATES_OVER).limit(0)).await?;
            let durations = inspector.top(&TopQuery::new().since(DURATIONS_OVER).limit(5)).await?;
            Ok::<_, Error>((rates, durations, inspector.last_hour(&TopQuery::new()).await?))
        };
        let (of_rows, of_timings) = tokio::join!(of_rows, of_timings);
        let ((overview, has_retired_rows, handoffs), (rates, durations, minutes)) =
            (of_rows?, of_timings?);
        Ok(Self { overview, has_retired_rows, rates, durations, minutes, handoffs })
    }

    fn kinds(&self) -> Markup {
        if self.overview.kinds.is_empty() {
            return empty("Each kind that has rows shows here.");
        }
        let body = html! { @for kind in &self.overview.kinds { tr {
            td { a.name href=(Search::of(&kind.kind, "", "").href()) { (escape(&kind.kind)) } }
            td.grow { span.chips {
                @let states = State::ALL.iter().map(|state| (state.as_str(), kind.in_state(*state)));
                @for (state, rows) in states.chain([("stuck", kind.stuck)]).filter(|(_, rows)| *rows > 0) {
                    a.count href=(Search::of(&kind.kind, state, "").href()) { (parts::badge_with(&format!("{}{} ", if state == "stuck" { "of these " } else { "" }, number(rows)), state)) }
                }
            } }
            @let [rates, durations] = [&self.rates, &self.durations].map(|top| top.kinds.iter().find(|timed| timed.kind == kind.kind));
            td.number { (text::rounded(rates.map_or(0.0, |of| of.timings.passes_per_second))) }
            td.number.minor { (text::timed(durations.map(|of| of.timings.mean_duration).unwrap_or_default())) }
        } } };
        html! {
            (table(&["Kind", "Rows", "#Passes/s", "#Mean?"], body))
            footer.minor { span.dim { "The mean is that of a firing, batch, mail or pass in " (covered(&self.durations, DURATIONS_OVER)) "." } }
        }
    }

    fn handoffs(&self) -> Markup {
        if self.handoffs.is_empty() {
            return empty("No row has been claimed or released lately.");
        }
        let body = html! { @for handoff in &self.handoffs { tr {
            td.grow {
                @if let Some(replica) = &handoff.replica { (replica_link(replica)) " " }
                @match handoff.event {
                    ClaimChange::Expired => span.alarm { "lost" },
                    event => (event),
                }
                " "
                @if handoff.rows == 1 { (row_link(&handoff.kind, &handoff.key)) } @else {
                    @if handoff.rows_is_capped { "at least " }
                    (counted(handoff.rows, "row"))
                }
                @if let Some(reason) = &handoff.reason { span.dim { " · " (escape(&reason.replace('_', " "))) } }
            }
            td.number { (ago(handoff.at, self.overview.at)) }
        } } };
        table(&["What", "#When"], body)
    }
}

impl Page for OverviewPage {
    fn title(&self) -> String {
        match self.overview.verdict.level {
            Level::Ok => "Overview".into(),
            _ => capitalized(&self.overview.verdict.headline),
        }
    }

    fn content(&self, token: Option<&FormToken>) -> Markup {
        let Overview { at, replicas: all, .. } = &self.overview;
        let rates_cover = covered(&self.rates, RATES_OVER);
        html! {
            (verdict::draw(&self.overview, self.has_retired_rows, token.is_some()))
            (charts::last_hour(&self.minutes, *at))
            (card("Replicas", html! { "figures of " (rates_cover) }, replicas::hottest(all, &self.rates, *at)))
            div.pair {
                (card("Kinds", html! { "passes of " (rates_cover) }, self.kinds()))
                (card("Recent handoffs", html! {}, self.handoffs()))
            }
            (parts::rankings(&self.durations))
        }
    }
}
