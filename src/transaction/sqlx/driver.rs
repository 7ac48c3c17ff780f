//! The few things that we ask of sqlx, for each version of it that is supported.
//!
//! The traits `Pool`, `Connection` and `DriverError` cannot be named outside the crate, so they are
//! no promise. Statements with parameters are sent unnamed, which works behind any pooler.

use std::ops::DerefMut;

use futures_util::future::BoxFuture;

use crate::store::command::{Value, Values};

/// sqlx's `PgPool`, in each version whose feature is on.
pub trait SqlxPool: Pool {}

/// sqlx's `PgConnection`, `PoolConnection` and `Transaction`, in each version whose feature is on.
pub trait SqlxConnection: AsConnection {}

pub trait Pool: Clone + Send + Sync + 'static {
    type Error: DriverError;
    type Connection: Connection<Error = Self::Error>;
    type Transaction: DerefMut<Target = Self::Connection> + Send + 'static;

    fn size(&self) -> usize;
    fn begin(self) -> BoxFuture<'static, Result<Self::Transaction, Self::Error>>;
    /// Returns whether the server confirmed it.
    fn rollback(tx: Self::Transaction) -> BoxFuture<'static, bool>;
}

pub trait AsConnection: Send {
    fn as_connection(&mut self) -> &mut impl Connection;
}

pub trait Connection: Send {
    type Error: DriverError;

    /// Sends statements without parameters in one message, and returns the first column of each row
    /// that has text there.
    fn batch(&mut self, sql: String) -> BoxFuture<'_, Result<Vec<String>, Self::Error>>;

    /// Returns the first column of the statement's one row, which is text, a `bigint` or `void`.
    fn select(
        &mut self,
        sql: String,
        params: Values,
    ) -> BoxFuture<'_, Result<Selected, Self::Error>>;
}

/// A selected value, as each type that it has.
pub struct Selected {
    pub(super) text: Option<String>,
    pub(super) number: Option<i64>,
}

pub trait DriverError: std::error::Error + Send + Sync + Sized + 'static {
    /// The SQLSTATE and the message, if the server sent the error.
    fn server_error(&self) -> Option<(&str, &str)>;

    /// Whether the server itself refused the statement and carries on. A fatal error can come after
    /// the commit is on disk, and a pooler reports a lost server under class 08.
    fn is_refusal(&self) -> bool;

    /// Whether the pool had no connection to give.
    fn is_from_pool(&self) -> bool;
}

/// `$sql` turns a `String` that we have built into what that version takes as a statement.
macro_rules! support {
    ($sqlx:ident, $sql:expr) => {
        const _: () = {
            use ::$sqlx::postgres::{PgDatabaseError, PgSeverity};
            use ::$sqlx::{Connection as _, Error, Executor, PgConnection, PgPool, Postgres, Row};

            impl SqlxPool for PgPool {}

            impl Pool for PgPool {
                type Error = Error;
                type Connection = PgConnection;
                type Transaction = ::$sqlx::Transaction<'static, Postgres>;

                fn size(&self) -> usize {
                    self.options().get_max_connections() as usize
                }

                fn begin(self) -> BoxFuture<'static, Result<Self::Transaction, Error>> {
                    Box::pin(async move { PgPool::begin(&self).await })
                }

                fn rollback(mut tx: Self::Transaction) -> BoxFuture<'static, bool> {
                    Box::pin(async move {
                        // The error of a statement that was dropped would pass for the rollback's.
                        let _ = tx.ping().await;
                        tx.rollback().await.is_ok()
                    })
                }
            }

            impl Connection for PgConnection {
                type Error = Error;

                fn batch(&mut self, sql: String) -> BoxFuture<'_, Result<Vec<String>, Error>> {
                    Box::pin(async move {
                        let rows = self.fetch_all(::$sqlx::raw_sql($sql(&sql))).await?;
                        Ok(rows.iter().filter_map(|row| row.try_get(0).ok()).collect())
                    })
                }

                fn select(
                    &mut self,
                    sql: String,
                    params: Values,
                ) -> BoxFuture<'_, Result<Selected, Error>> {
                    Box::pin(async move {
                        let mut query = ::$sqlx::query($sql(&sql)).persistent(false);
                        for value in params.0 {
                            query = match value {
                                Value::Text(value) => query.bind(value),
                                Value::BigInt(value) => query.bind(value),
                                Value::Texts(values) => query.bind(values),
                                Value::BigInts(values) => query.bind(values),
                                Value::Integers(values) => query.bind(values),
                                Value::Booleans(values) => query.bind(values),
                            };
                        }
                        let row = query.fetch_one(self).await?;
                        Ok(Selected {
                            text: row.try_get(0).unwrap_or(None),
                            number: row.try_get(0).unwrap_or(None),
                        })
                    })
                }
            }

            impl DriverError for Error {
                fn server_error(&self) -> Option<(&str, &str)> {
                    let error: &PgDatabaseError = self.as_database_error()?.try_downcast_ref()?;
                    Some((error.code(), error.message()))
                }

                fn is_refusal(&self) -> bool {
                    let error = self.as_database_error().and_then(|error| error.try_downcast_ref());
                    error.is_some_and(|error: &PgDatabaseError| {
                        error.severity() == PgSeverity::Error && !error.code().starts_with("08")
                    })
                }

                fn is_from_pool(&self) -> bool {
                    matches!(self, Error::PoolTimedOut | Error::PoolClosed)
                }
            }

    support!(@connection PgConnection);
    support!(@connection ::$sqlx::pool::PoolConnection<Postgres>);
    support!(@connection ::$sqlx::Transaction<'_, Postgres>);
        };
    };
    (@connection $type:ty) => {
        impl SqlxConnection for $type {}

        impl AsConnection for $type {
            fn as_connection(&mut self) -> &mut impl Connection {
                let connection: &mut PgConnection = self;
                connection
            }
        }
    };
}

#[cfg(feature = "sqlx-0_8")]
support!(sqlx_0_8, String::as_str);
#[cfg(feature = "sqlx-0_9")]
support!(sqlx, |sql: &String| ::sqlx::AssertSqlSafe(sql.clone()));
