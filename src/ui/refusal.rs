//! Why a page cannot be shown, or an action was not taken.

use crate::Error;

#[derive(Clone, Debug)]
pub(super) struct Refusal {
    pub status: u16,
    pub title: &'static str,
    pub detail: String,
}

impl Refusal {
    pub fn invalid(detail: impl ToString) -> Self {
        Self { status: 400, title: "That is not valid", detail: detail.to_string() }
    }

    pub fn forbidden(detail: impl Into<String>) -> Self {
        Self { status: 403, title: "Not allowed", detail: detail.into() }
    }

    pub fn not_found(detail: impl Into<String>) -> Self {
        Self { status: 404, title: "Not found", detail: detail.into() }
    }

    pub fn conflict(detail: impl Into<String>) -> Self {
        Self { status: 409, title: "That cannot be done now", detail: detail.into() }
    }

    /// For the answer to a row message, whose fields have been checked.
    pub fn of_message(error: Error) -> Self {
        match error {
            Error::Invalid(why) => {
                Self::conflict(why.replace("set despite_pruning", "tick the box below"))
            }
            other => other.into(),
        }
    }

    /// Whether the same request may work in a while.
    pub fn may_pass(&self) -> bool {
        self.status == 404 || self.status >= 500
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let (status, title, detail) = match error {
            Error::Invalid(why) => return Self::invalid(why),
            Error::UnknownRow { .. } => return Self::not_found(error.to_string()),
            Error::Unavailable(why) => (503, "The database is unavailable", why),
            Error::Database { message, sqlstate } if sqlstate == "42501" => {
                (500, "The dashboard's database role lacks a grant", message)
            }
            Error::Database { message, .. } => (500, "The database refused", message),
            error => (503, "The fleet cannot be read", error.to_string().into()),
        };
        Self { status, title, detail: detail.trim_start_matches("pgfleet: ").into() }
    }
}
