//! The statements that send mail and fetch replies.
//!
//! A batch of tells and asks is one statement, with one entry in the feed. The listing that announces a small ask
//! also brings its body, so an ask takes four statements: send, list, answer and collect.

use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use pgfleet_actors::model::RowId;
use pgfleet_actors::store::{
    Answer, AskerId, Due, MailId, MailRange, NewMail, Outgoing, Replies, SendProblem, SenderStore,
    SentMail,
};
use tokio_postgres::types::Type;

use super::{Fields, PgStore, column, first, list, micros};
use crate::Error;

#[async_trait(?Send)]
impl SenderStore for PgStore {
    async fn send_mail(
        &self,
        asker: AskerId,
        mail: &[NewMail],
    ) -> Result<Vec<Result<SentMail, SendProblem>>, Error> {
        let params = [
            (&asker.0 as _, Type::INT8),
            (&column(mail, |one| &*one.mail.kind) as _, Type::TEXT_ARRAY),
            (&column(mail, |one| &*one.mail.key) as _, Type::TEXT_ARRAY),
            (&column(mail, |one| one.mail.body.as_deref().ok()) as _, Type::TEXT_ARRAY),
            (&column(mail, |one| one.timeout.map(micros)) as _, Type::INT8_ARRAY),
            (&if_any(mail, due_time) as _, Type::INT8_ARRAY),
            (&if_any(mail, delay) as _, Type::INT8_ARRAY),
            (&if_any(mail, |one| one.timer.as_deref()) as _, Type::TEXT_ARRAY),
            (&if_any(mail, |one| one.idempotency_key.as_deref()) as _, Type::TEXT_ARRAY),
            (&if_any(mail, |one| one.traceparent.as_deref()) as _, Type::TEXT_ARRAY),
        ];
        let call = self.call("_send_mail($1, $2, $3, $4::jsonb[], $5, $6, $7, $8, $9, $10)");
        let sent = self.messages.query(&call, &params).await?;
        let sent = first(&sent)?;
        let ids = list(sent, "row_ids")?.into_iter().zip(list(sent, "mail_ids")?);
        Ok(ids.zip(list(sent, "problems")?).map(|(ids, problem)| outcome(ids, problem)).collect())
    }

    async fn withdraw_asks(&self, asker: AskerId, asks: &[SentMail]) -> Result<(), Error> {
        let params = [
            (&asker.0 as _, Type::INT8),
            (&column(asks, |ask| ask.row.0) as _, Type::INT8_ARRAY),
            (&column(asks, |ask| ask.mail.0) as _, Type::INT8_ARRAY),
        ];
        self.messages.query(&self.call("_withdraw_asks($1, $2, $3)"), &params).await.map(drop)
    }

    async fn collect_replies(
        &self,
        asker: AskerId,
        awaited: &[MailRange],
        ended: &[MailId],
    ) -> Result<Replies, Error> {
        let params = [
            (&asker.0 as _, Type::INT8),
            (&column(awaited, |ids| ids.first.0) as _, Type::INT8_ARRAY),
            (&column(awaited, |ids| ids.last.0) as _, Type::INT8_ARRAY),
            (&column(ended, |id| id.0) as _, Type::INT8_ARRAY),
        ];
        let mut replies = Replies::default();
        for row in
            self.messages.query(&self.call("_collect_replies($1, $2, $3, $4)"), &params).await?
        {
            let text = String::from_utf8_lossy(row.field("text_bytes")?).into();
            let answer = if row.field("is_refusal")? { Answer::Refusal } else { Answer::Reply };
            replies.answers.push((MailId(row.field("mail_id")?), answer(text)));
            replies.may_have_more = row.field("may_have_more")?;
        }
        Ok(replies)
    }
}

/// A column that is NULL if all its values are.
fn if_any<'a, T>(
    mail: &'a [NewMail],
    field: impl Fn(&'a Outgoing) -> Option<T>,
) -> Option<Vec<Option<T>>> {
    let values: Vec<_> = mail.iter().map(|one| field(&one.mail)).collect();
    values.iter().any(Option::is_some).then_some(values)
}

/// Rounded up, so that mail is never early.
fn whole_micros(span: Duration) -> i64 {
    micros(span.saturating_add(Duration::from_nanos(999)))
}

/// The microseconds from 1970 until the mail is due, if it was given a time.
pub(super) fn due_time(mail: &Outgoing) -> Option<i64> {
    let Some(Due::At(time)) = mail.due else { return None };
    Some(time.duration_since(UNIX_EPOCH).map_or(0, whole_micros))
}

/// The microseconds until the mail is due, if it was given a delay.
pub(super) fn delay(mail: &Outgoing) -> Option<i64> {
    let Some(Due::After(delay)) = mail.due else { return None };
    Some(whole_micros(delay))
}

fn outcome(
    ids: (Option<i64>, Option<i64>),
    problem: Option<&str>,
) -> Result<SentMail, SendProblem> {
    match ids {
        (Some(row), Some(mail)) => Ok(SentMail { row: RowId(row), mail: MailId(mail) }),
        _ => Err(problem.and_then(|word| word.parse().ok()).unwrap_or(SendProblem::Unserved)),
    }
}
