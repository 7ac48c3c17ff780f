//! Answers a request: an asset, a page, an action's form, or the action.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use super::action::{Action, Done, Fields};
use super::http::{Request, Response};
use super::pages::{self, Form, Frame};
use super::place::{Place, decode};
use super::refusal::Refusal;
use super::{Access, Dashboard, assets};

const CLOSED: &str = "\
This pgfleet dashboard shows nothing until the app says who may see it.

If this address is behind the app's own login, add one call:

    Dashboard::new(&fleet).allow_anyone(Access::read_only())

To decide for each request, mount it with `axum_0_8_with` or `actix_web_with`.
";

impl Dashboard {
    /// `access` is `None` if the app has not said who may see the dashboard.
    pub(super) async fn respond(&self, request: &Request<'_>, access: Option<&Access>) -> Response {
        let Some(access) = access else { return Response::text(403, CLOSED) };
        let name = request.path.strip_prefix('/').unwrap_or(request.path);
        if let Some(asset) = assets::find(name, request.query) {
            return asset;
        }
        // Relative links would lead out of the prefix. Adding only a slash would loop in an app
        // that strips those.
        if name.is_empty() && !request.whole_path.ends_with('/') {
            return Response::see_other(format!(
                "{}/{}",
                request.whole_path,
                Place::Overview.href()
            ));
        }
        if !access.may_read {
            return Response::text(403, "You may not see this dashboard.");
        }
        let frame = Frame::new(self.fleet.schema(), access);
        let answer = match (request.method, Action::parse(name, request.query).transpose()) {
            ("GET" | "HEAD", None) => self.page(name, request.query, frame).await,
            ("GET" | "HEAD", Some(action)) => self.ask(action, frame).await,
            ("POST", Some(action)) => self.act(action, request, frame).await,
            (_, action) => {
                let allowed = if action.is_some() { "GET, HEAD, POST" } else { "GET, HEAD" };
                Ok(Response::text(405, "That method is not allowed here.").with("allow", allowed))
            }
        };
        answer.unwrap_or_else(|refusal| Response::html(refusal.status, frame.around(&refusal)))
    }

    async fn page(&self, name: &str, query: &str, frame: Frame<'_>) -> Result<Response, Refusal> {
        #[derive(Deserialize)]
        struct Notice {
            done: Done,
        }
        let (place, secrets) = (Place::parse(name, query)?, frame.access.sees_secrets);
        let read = Box::pin(pages::read(self.inspector.clone(), place.clone(), secrets));
        let patience = self.inspector.database().pool.timeout;
        let key = (place.clone(), secrets && matches!(place, Place::Row(_)));
        let reading = self.cache.get(key, patience, read).await;

        let left = reading.expires_at.saturating_duration_since(Instant::now());
        let frame = Frame {
            place: Some(&place),
            done: decode::<Notice>(query.as_bytes()).ok().map(|notice| notice.done),
            refresh_in: Some(left + Duration::from_millis(50)),
            ..frame
        };
        Ok(match reading.page {
            Ok(page) => Response::html(200, frame.around(&*page)),
            Err(refusal) => {
                let refresh_in = frame.refresh_in.filter(|_| refusal.may_pass());
                Response::html(refusal.status, Frame { refresh_in, ..frame }.around(&refusal))
            }
        })
    }

    async fn ask(
        &self,
        action: Result<Action, Refusal>,
        frame: Frame<'_>,
    ) -> Result<Response, Refusal> {
        may_act(frame.access)?;
        Ok(Response::html(200, frame.around(&Form::read(&self.inspector, action?).await?)))
    }

    async fn act(
        &self,
        action: Result<Action, Refusal>,
        request: &Request<'_>,
        frame: Frame<'_>,
    ) -> Result<Response, Refusal> {
        may_act(frame.access)?;
        if !request.is_from_own_page() {
            return Err(Refusal::forbidden(
                "the browser did not say that this came from the dashboard's own page",
            ));
        }
        let body =
            request.body.ok_or_else(|| Refusal::invalid("the form is too long, or broke off"))?;
        let (action, fields): (_, Fields) = (action?, decode(body)?);
        if fields.lowers_target_unconfirmed() {
            return Ok(Response::html(200, frame.around(&Form::again(action, fields, None))));
        }
        let outcome = self.take(&action, &fields, frame.access).await;
        self.cache.clear();
        Ok(match outcome {
            Ok(done) => Response::see_other(done.href(&action.place())),
            Err(refusal) => {
                let status = refusal.status;
                Response::html(status, frame.around(&Form::again(action, fields, Some(refusal))))
            }
        })
    }
}

fn may_act(access: &Access) -> Result<(), Refusal> {
    access
        .may_act
        .then_some(())
        .ok_or_else(|| Refusal::forbidden("this dashboard is read-only for you"))
}
