//! The few things that we ask of sqlx, for each version of it that is supported.
//!
//! The traits `DriverPool` and `DriverConnection` cannot be named outside the crate, so they are
//! no promise. Statements with parameters are sent unnamed, which inside a transaction works behind
//! any pooler.

use std::ops::{Deref, DerefMut};

use futures_util::future::BoxFuture;
use self_cell::{MutBorrow, self_cell};

use crate::pg::{DriverError, Params, Value};

/// sqlx's `PgPool`, in each version whose feature is on.
pub trait SqlxPool: DriverPool {}

/// sqlx's `PgConnection`, `PoolConnection` and `Transaction`, in each version whose feature is on.
pub trait SqlxConnection: AsConnection {}

pub trait DriverPool: Send + Sync + 'static {
    type Error: DriverError;
    type Connection: DriverConnection<Error = Self::Error>;
    /// Dropping it closes its connection, which may be silent or in the middle of a statement.
    type Transaction: DerefMut<Target = Self::Connection> + Send + 'static;

    fn size(&self) -> usize;
    fn begin(&self) -> BoxFuture<'_, Result<Self::Transaction, Self::Error>>;

    /// Whether the error says that the pool had no connection to give.
    fn gave_none(error: &Self::Error) -> bool;

    /// Returns the connection to the pool, and leaves it to sqlx to roll the transaction back.
    fn give_back(tx: Self::Transaction);
}

pub trait AsConnection: Send {
    fn as_connection(&mut self) -> &mut impl DriverConnection;
}

pub trait DriverConnection: Send {
    type Error: DriverError;

    /// Whether sqlx believes that a transaction is open.
    fn has_transaction(&self) -> bool;

    /// Reads the answers to statements that were dropped, up to the first error.
    fn drain(&mut self) -> BoxFuture<'_, ()>;

    /// Sends statements without parameters in one message, and returns the first column of each row
    /// that has text there.
    fn batch(&mut self, sql: String) -> BoxFuture<'_, Result<Vec<String>, Self::Error>>;

    /// Returns the first column of the statement's one row, which is text, a `bigint` or `void`.
    fn select(
        &mut self,
        sql: String,
        params: Params,
    ) -> BoxFuture<'_, Result<Selected, Self::Error>>;
}

/// A selected value, as each type that it has.
pub struct Selected {
    pub(super) text: Option<String>,
    pub(super) number: Option<i64>,
}

/// `$sql` turns a `String` that we have built into what that version takes as a statement.
macro_rules! support {
    ($sqlx:ident, $sql:expr) => {
        const _: () = {
            use ::$sqlx::pool::PoolConnection;
            use ::$sqlx::postgres::{PgDatabaseError, PgSeverity};
            use ::$sqlx::{Connection as _, Error, Executor, PgConnection, PgPool, Postgres, Row};

            /// sqlx's own guard would wait for the server without a time limit, and meanwhile keep
            /// its place in the pool. In 0.8 it also gives back a connection that is halfway through BEGIN.
            pub struct CloseOnDrop(Option<PoolConnection<Postgres>>);

            impl Drop for CloseOnDrop {
                fn drop(&mut self) {
                    drop(self.0.take().map(PoolConnection::detach));
                }
            }

            type Borrowing<'a> = ::$sqlx::Transaction<'a, Postgres>;

            self_cell!(
                pub struct Begun {
                    owner: MutBorrow<CloseOnDrop>,
                    #[covariant, async_builder]
                    dependent: Borrowing,
                }
            );

            impl Deref for Begun {
                type Target = PgConnection;

                fn deref(&self) -> &PgConnection {
                    self.borrow_dependent()
                }
            }

            impl DerefMut for Begun {
                fn deref_mut(&mut self) -> &mut PgConnection {
                    self.with_dependent_mut(|_, tx| &mut **tx)
                }
            }

            impl SqlxPool for PgPool {}

            impl DriverPool for PgPool {
                type Error = Error;
                type Connection = PgConnection;
                type Transaction = Begun;

                fn size(&self) -> usize {
                    self.options().get_max_connections() as usize
                }

                fn begin(&self) -> BoxFuture<'_, Result<Begun, Error>> {
                    Box::pin(async move {
                        let lent = MutBorrow::new(CloseOnDrop(Some(self.acquire().await?)));
                        Begun::try_new(lent, async |lent| {
                            lent.borrow_mut().0.as_mut().ok_or(Error::PoolClosed)?.begin().await
                        })
                        .await
                    })
                }

                fn gave_none(error: &Error) -> bool {
                    matches!(error, Error::PoolTimedOut | Error::PoolClosed)
                }

                fn give_back(tx: Begun) {
                    let mut lent = tx.into_owner().into_inner();
                    drop(lent.0.take_if(|connection| !connection.is_in_transaction()));
                }
            }

            impl DriverConnection for PgConnection {
                type Error = Error;

                fn has_transaction(&self) -> bool {
                    self.is_in_transaction()
                }

                fn drain(&mut self) -> BoxFuture<'_, ()> {
                    Box::pin(async move { drop(self.ping().await) })
                }

                fn batch(&mut self, sql: String) -> BoxFuture<'_, Result<Vec<String>, Error>> {
                    Box::pin(async move {
                        let rows = self.fetch_all(::$sqlx::raw_sql($sql(&sql))).await?;
                        Ok(rows.iter().filter_map(|row| row.try_get(0).ok()).collect())
                    })
                }

                fn select(
                    &mut self,
                    sql: String,
                    params: Params,
                ) -> BoxFuture<'_, Result<Selected, Error>> {
                    Box::pin(async move {
                        let mut query = ::$sqlx::query($sql(&sql)).persistent(false);
                        for value in params.0 {
                            query = match value {
                                Value::Untyped(value) => query.bind(value.0),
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

                fn is_plain_error(&self) -> bool {
                    let error = self.as_database_error().and_then(|error| error.try_downcast_ref());
                    error.is_some_and(|error: &PgDatabaseError| {
                        error.severity() == PgSeverity::Error
                    })
                }

                fn is_broken(&self) -> bool {
                    matches!(self, Error::Io(_))
                }

                fn describe(&self) -> String {
                    self.to_string()
                }
            }

    support!(@connection PgConnection);
    support!(@connection PoolConnection<Postgres>);
    support!(@connection ::$sqlx::Transaction<'_, Postgres>);
        };
    };
    (@connection $type:ty) => {
        impl SqlxConnection for $type {}

        impl AsConnection for $type {
            fn as_connection(&mut self) -> &mut impl DriverConnection {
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
