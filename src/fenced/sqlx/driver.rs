//! The few things that we ask of sqlx, for each version of it that is supported.
//!
//! The traits `DriverPool` and `DriverConnection` cannot be named outside the crate, so they are
//! no promise. An unnamed statement takes sqlx two round trips, but inside a transaction it works
//! behind any pooler.

use std::ops::{Deref, DerefMut};

use futures_util::future::BoxFuture;
use self_cell::{MutBorrow, self_cell};

use crate::fenced::turns::PoolKey;
use crate::fenced::wire::{Message, Selected};
use crate::pg::{DriverError, Value};

/// sqlx's `PgPool`, in each version whose feature is on.
pub trait SqlxPool: DriverPool {}

/// sqlx's `PgConnection`, `PoolConnection` and `Transaction`, in each version whose feature is on.
pub trait SqlxConnection: AsConnection {}

pub trait DriverPool: Send + Sync + 'static {
    type Error: DriverError;
    type Connection: DriverConnection<Error = Self::Error>;
    /// Dropping either of these closes its connection, which may be silent or in the middle of a statement.
    type Acquired: Send;
    type Transaction: DerefMut<Target = Self::Connection> + Send + 'static;

    /// Tells pools apart, and says how many connections this one has.
    fn key(&self) -> PoolKey;

    fn acquire(&self) -> BoxFuture<'_, Result<Self::Acquired, Self::Error>>;
    fn connection(acquired: &mut Self::Acquired) -> Option<&mut Self::Connection>;

    /// Begins a transaction with `sql`. If that fails, it gives the connection back with the error.
    fn begin(acquired: Self::Acquired, sql: String) -> BoxFuture<'static, Begin<Self>>;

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
    fn drain(&mut self) -> BoxFuture<'_, Result<(), Self::Error>>;

    /// Whether the app has named statements on it, which shows that no pooler would lose one.
    fn has_prepared(&self) -> bool;

    fn send(
        &mut self,
        message: Message,
        is_prepared: bool,
    ) -> BoxFuture<'_, Result<Selected, Self::Error>>;
}

pub type Begin<P> =
    Result<<P as DriverPool>::Transaction, (<P as DriverPool>::Acquired, <P as DriverPool>::Error)>;

/// `$sql` turns text that we have built into what that version takes as a statement.
macro_rules! support {
    ($sqlx:ident, $sql:expr) => {
        const _: () = {
            use ::$sqlx::pool::PoolConnection;
            use ::$sqlx::postgres::{PgDatabaseError, PgRow, PgSeverity};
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
                type Acquired = CloseOnDrop;
                type Transaction = Begun;

                fn key(&self) -> PoolKey {
                    let options = self.options();
                    PoolKey {
                        address: std::ptr::from_ref(options).addr(),
                        size: options.get_max_connections() as usize,
                    }
                }

                fn acquire(&self) -> BoxFuture<'_, Result<CloseOnDrop, Error>> {
                    Box::pin(async move { Ok(CloseOnDrop(Some(PgPool::acquire(self).await?))) })
                }

                fn connection(acquired: &mut CloseOnDrop) -> Option<&mut PgConnection> {
                    acquired.0.as_deref_mut()
                }

                fn begin(acquired: CloseOnDrop, sql: String) -> BoxFuture<'static, Begin<Self>> {
                    Box::pin(async move {
                        let begun =
                            Begun::try_new_or_recover(MutBorrow::new(acquired), async |lent| {
                                let connection = Self::connection(lent.borrow_mut());
                                connection.ok_or(Error::PoolClosed)?.begin_with($sql(sql)).await
                            });
                        begun.await.map_err(|(lent, error)| (lent.into_inner(), error))
                    })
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

                fn drain(&mut self) -> BoxFuture<'_, Result<(), Error>> {
                    Box::pin(self.flush())
                }

                fn has_prepared(&self) -> bool {
                    self.cached_statements_size() > 0
                }

                fn send(
                    &mut self,
                    Message { sql, params }: Message,
                    is_prepared: bool,
                ) -> BoxFuture<'_, Result<Selected, Error>> {
                    let value = |row: PgRow| Selected {
                        text: row.try_get(0).ok(),
                        bigint: row.try_get(0).ok(),
                    };
                    Box::pin(async move {
                        if params.0.is_empty() {
                            let mut rows = self.fetch_all(::$sqlx::raw_sql($sql(&*sql))).await?;
                            return Ok(rows.pop().map(value).unwrap_or_default());
                        }
                        let mut query = ::$sqlx::query($sql(&*sql)).persistent(is_prepared);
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
                        Ok(query.fetch_all(self).await?.pop().map(value).unwrap_or_default())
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
support!(sqlx_0_8, std::convert::identity);
#[cfg(feature = "sqlx-0_9")]
support!(sqlx, ::sqlx::AssertSqlSafe);
