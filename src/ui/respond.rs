//! Answers a request: an asset, a page, an action's form, or the action.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use super::action::{Action, Done, Fields, FormToken, Outcome, Subject};
use super::http::{Request, Response, Source};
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

const OUTDATED_FORM: &str = "this form is more than a day old, or did not come from the dashboard's own page, so open \
    it again. If that does not help, have the proxy pass the Host header on, as in nginx's \
    `proxy_set_header Host $http_host`";

impl Dashboard {
    /// `access` is `None` if the app has not said who may see the dashboard.
    pub(super) async fn respond(&self, request: &Request<'_>, access: Option<&Access>) -> Response {
        let Some(access) = access else { return Response::text(403, CLOSED) };
        let name = request.path.trim_start_matches('/');
        if let Some(asset) = assets::find(name, request.query) {
            return asset;
        }
        // See `Frame::entry`. Its link has one folder too many if the app has trimmed a slash.
        if name.ends_with("/overview") {
            return Response::see_other("../overview".into());
        }
        if !access.may_read {
            return Response::text(403, "You may not see this dashboard.");
        }
        let entry =
            name.is_empty().then(|| request.whole_path.rsplit('/').next().unwrap_or_default());
        let frame = Frame { entry, ..Frame::new(self.fleet.schema(), access) };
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
        let key = (place.clone(), secrets && matches!(place, Place::Row(_) | Place::Mail(_)));
        let reading = self.cache.get(key, patience, read).await;

        let left = reading.expires_at.saturating_duration_since(Instant::now());
        let frame = Frame {
            place: Some(&place),
            done: decode::<Notice>(query.as_bytes()).ok().map(|notice| notice.done),
            refresh_in: Some(left + Duration::from_millis(50)),
            ..frame
        };
        Ok(match reading.page {
            Ok(read) => {
                Response::html(200, frame.with_token(read.token.as_ref()).around(&*read.page))
            }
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
        let (token, action) = (self.form_token(frame.access).await?, action?);
        let subject = Subject::read(&self.inspector, &action).await?;
        let form = Form::new(action, Fields::default(), subject, &token, frame.access.sees_secrets);
        Ok(Response::html(200, frame.around(&form)))
    }

    async fn act(
        &self,
        action: Result<Action, Refusal>,
        request: &Request<'_>,
        frame: Frame<'_>,
    ) -> Result<Response, Refusal> {
        may_act(frame.access)?;
        if request.source() == Source::Elsewhere {
            return Err(Refusal::forbidden(
                "the browser did not say that this came from the dashboard's own page",
            ));
        }
        let body =
            request.body.ok_or_else(|| Refusal::invalid("the form is too long, or broke off"))?;
        let (action, fields): (_, Fields) = (action?, decode(body)?);
        let attempt = async {
            let token = self.form_token(frame.access).await?;
            if request.source() == Source::Unknown && !token.accepts(&fields.token) {
                return Err(Refusal::forbidden(OUTDATED_FORM));
            }
            if fields.lowers_target_unconfirmed() {
                return Ok(None);
            }
            Ok(Some((self.take(&action, &fields, frame.access).await?, token)))
        };
        let outcome = attempt.await;
        self.cache.clear();
        let (status, form) = match outcome {
            Ok(Some((Outcome::Done(done), _))) => {
                return Ok(Response::see_other(done.href(&action.place())));
            }
            Ok(Some((Outcome::AskAgain(subject), token))) => {
                (409, Form::new(action, fields, subject, &token, frame.access.sees_secrets))
            }
            Ok(None) => (200, Form::again(action, fields, None)),
            Err(refusal) if refusal.status == 403 => return Err(refusal),
            Err(refusal) => (refusal.status, Form::again(action, fields, Some(refusal))),
        };
        Ok(Response::html(status, frame.around(&form)))
    }

    async fn form_token(&self, access: &Access) -> Result<FormToken, Refusal> {
        may_act(access)?;
        FormToken::read(&self.inspector).await?.ok_or_else(|| {
            Refusal::forbidden(
                "the dashboard's database role may only read; its actions need a replica's grants",
            )
        })
    }
}

fn may_act(access: &Access) -> Result<(), Refusal> {
    access
        .may_act
        .then_some(())
        .ok_or_else(|| Refusal::forbidden("this dashboard is read-only for you"))
}
