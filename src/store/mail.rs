//! The statements that read and answer mail.

use async_trait::async_trait;
use pgfleet_actors::store::{Answer, Answered, Answering, Incoming, MailId, MailStore, Page, Read};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::{Fields, PgStore, column, duration, first};
use crate::Error;

#[async_trait(?Send)]
impl MailStore for PgStore {
    async fn read_mail(&self, reads: &[Read]) -> Result<Vec<Option<Page>>, Error> {
        // The arrays differ in length, so each travels as text.
        let taken =
            |read: &Read| format!("{{{}}}", column(&read.taken, |id| id.0.to_string()).join(","));
        let most = |read: &Read| i32::try_from(read.most).unwrap_or(i32::MAX - 1);
        let params = [
            (&column(reads, |read| read.token.0) as _, Type::INT8_ARRAY),
            (&column(reads, taken) as _, Type::TEXT_ARRAY),
            (&column(reads, most) as _, Type::INT4_ARRAY),
        ];
        let found = self.messages.query(&self.call("_read_mail($1, $2, $3)"), &params).await?;
        found.iter().map(page).collect()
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
}

fn page(row: &Row) -> Result<Option<Page>, Error> {
    if row.field("is_lost")? {
        return Ok(None);
    }
    let (ids, bodies): (Vec<i64>, Vec<Vec<u8>>) = (row.field("ids")?, row.field("bodies")?);
    let (ages, left): (Vec<i64>, Vec<Option<i64>>) = (row.field("ages")?, row.field("times_left")?);
    let incoming = |((id, body), (age, left)): (_, (_, Option<_>))| Incoming {
        id: MailId(id),
        body,
        age: duration(age),
        time_left: left.map(duration),
    };
    Ok(Some(Page {
        mail: ids.into_iter().zip(bodies).zip(ages.into_iter().zip(left)).map(incoming).collect(),
        unanswered: row.field::<Vec<i64>>("unanswered")?.into_iter().map(MailId).collect(),
        has_more: row.field("has_more")?,
    }))
}
