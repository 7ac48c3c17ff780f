//! The statements that read and answer mail.

use async_trait::async_trait;
use pgfleet_actors::model::Token;
use pgfleet_actors::store::{
    Answer, Answered, Answering, Incoming, MailId, MailRange, MailStore, Page, Read, Tries, TryNote,
};
use serde_json::json;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::{Fields, PgStore, column, duration, first};
use crate::Error;

#[async_trait(?Send)]
impl MailStore for PgStore {
    async fn read_mail(&self, reads: &[Read]) -> Result<Vec<Option<Page>>, Error> {
        let taken: Vec<_> = reads.iter().flat_map(|read| &read.taken).map(|id| id.0).collect();
        let most = |read: &Read| i32::try_from(read.most).unwrap_or(i32::MAX - 1);
        let params = [
            (&column(reads, |read| read.token.0) as _, Type::INT8_ARRAY),
            (&column(reads, |read| read.ids.first.0) as _, Type::INT8_ARRAY),
            (&column(reads, |read| read.ids.last.0) as _, Type::INT8_ARRAY),
            (&column(reads, most) as _, Type::INT4_ARRAY),
            (&taken as _, Type::INT8_ARRAY),
        ];
        let found =
            self.messages.query(&self.call("_read_mail($1, $2, $3, $4, $5)"), &params).await?;
        let place = |row: &Row| row.field::<i64>("place").ok();
        found.chunk_by(|one, next| place(one) == place(next)).map(page).collect()
    }

    async fn answer_mail(&self, answers: &[Answering]) -> Result<Vec<Answered>, Error> {
        let (replies, refusals): (Vec<_>, Vec<_>) = (answers.iter())
            .map(|one| match &one.answer {
                Answer::Reply(json) => (Some(&**json), None),
                Answer::Refusal(why) => (None, Some(&**why)),
            })
            .unzip();
        let params = [
            (&column(answers, |one| one.token.0) as _, Type::INT8_ARRAY),
            (&column(answers, |one| one.mail.0) as _, Type::INT8_ARRAY),
            (&replies as _, Type::TEXT_ARRAY),
            (&refusals as _, Type::TEXT_ARRAY),
        ];
        let stored =
            self.messages.query(&self.call("_answer_batch($1, $2, $3, $4)"), &params).await?;
        let outcome = |word| match word {
            "stored" => Answered::Stored,
            "gone" => Answered::Gone,
            "locked" => Answered::Locked,
            _ => Answered::ClaimLost,
        };
        Ok(first(&stored)?.field::<Vec<&str>>(0)?.into_iter().map(outcome).collect())
    }

    async fn note_tries(&self, notes: &[(Token, TryNote)]) -> Result<Vec<bool>, Error> {
        match self.send_notes(notes, str::to_owned).await {
            // The database's encoding lacks a character of a reason.
            Err(Error::Invalid(_)) => {
                self.send_notes(notes, |text| text.escape_default().to_string()).await
            }
            sent => sent,
        }
    }
}

impl PgStore {
    async fn send_notes(
        &self,
        notes: &[(Token, TryNote)],
        text: fn(&str) -> String,
    ) -> Result<Vec<bool>, Error> {
        let as_json = |(token, note): &(Token, TryNote)| match note {
            TryNote::UnderWay(mail) => {
                json!({"token": token.0, "under_way": column(mail, |id| id.0)})
            }
            TryNote::Failed { mail, failures, give_up } => json!({
                "token": token.0, "mail": mail.0, "failures": failures, "reason": give_up.as_deref().map(text),
            }),
        };
        let notes: serde_json::Value = notes.iter().map(as_json).collect();
        let params = [(&notes as _, Type::JSONB)];
        first(&self.messages.query(&self.call("_note_tries($1)"), &params).await?)?.field(0)
    }
}

fn page(rows: &[Row]) -> Result<Option<Page>, Error> {
    if first(rows)?.field("is_lost")? {
        return Ok(None);
    }
    let mut page = Page::default();
    for row in rows {
        let Some(id) = row.field::<Option<i64>>("id")?.map(MailId) else { break };
        page.earlier.extend(row.field::<Option<i64>>("follows")?.map(MailId));
        match row.field("body")? {
            Some(body) => page.mail.push(Incoming {
                id,
                sent_as: row.field::<Option<i64>>("sent_as")?.map(MailId),
                timer: (row.field::<Option<&[u8]>>("timer")?)
                    .map(|name| String::from_utf8_lossy(name).into()),
                traceparent: row.field::<Option<&str>>("traceparent")?.map(Into::into),
                body,
                age: duration(row.field("age")?),
                time_left: row.field::<Option<i64>>("time_left")?.map(duration),
                tries: Tries {
                    failures: row.field::<i32>("failures")?.unsigned_abs(),
                    crashes: row.field::<i32>("crashes")?.unsigned_abs(),
                    follows_crash: row.field("follows_crash")?,
                },
                is_copy: row.field("is_copy")?,
            }),
            None => page.rest = Some(MailRange { first: id, last: MailId(row.field("last_id")?) }),
        }
    }
    Ok(Some(page))
}
