//! Rows that retire and come back, by hand and on demand. The database keeps a row's checkpoints and
//! mail under its id, so a row must have the same id until it is removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pgfleet_actors::messages::{Declare, Remove, Retire};
use pgfleet_actors::model::{MANAGER_KIND, RowId};

use super::calm::ensure;
use super::chaos::{Fleet, KINDS};
use crate::support::secs;

/// The on-demand kind. Its rows are never removed.
pub const CART: &str = "cart";

/// The rows that are there or retired, by key.
#[derive(Default)]
pub struct Lives {
    ids: BTreeMap<Arc<str>, RowId>,
    retired: BTreeSet<RowId>,
}

impl Lives {
    pub fn ids(&self) -> impl Iterator<Item = RowId> {
        self.ids.values().copied()
    }

    pub fn id(&self, key: &str) -> Option<RowId> {
        self.ids.get(key).copied()
    }
}

impl Fleet<'_> {
    pub fn random_cart(&mut self) -> String {
        format!("cart-{}", self.dice.below(3))
    }

    /// Notes which rows have gone or come back since the last look.
    pub fn follow_lives(&mut self) {
        let mut gone: BTreeSet<_> = self.lives.ids().collect();
        for row in self.w.db.rows().into_iter().filter(|row| &*row.kind != MANAGER_KIND) {
            let id = *self.lives.ids.entry((*row.key).into()).or_insert(row.id);
            assert_eq!(id, row.id, "{row:?} came back without what it had");
            if self.lives.retired.contains(&id) {
                let is_cart = &*row.kind == CART;
                self.note(
                    if is_cart { "rows brought back by mail" } else { "rows declared again" },
                    &row.key,
                );
            }
            gone.remove(&id);
        }
        for cart in
            self.lives.ids.iter().filter(|(key, id)| key.starts_with(CART) && gone.contains(id))
        {
            assert_eq!(self.w.db.waiting_mail(*cart.1), [], "the mail of {cart:?} is stranded");
        }
        self.lives.retired = gone;
    }

    pub fn removal(&mut self, kind: &str, key: &str) -> Remove {
        self.lives.ids.remove(key);
        Remove::new(kind, key).if_exists()
    }

    /// A row that is declared again at once does so while its last claim still stands.
    pub fn retire_some(&mut self) {
        let n = self.dice.below(self.rows);
        let (kind, key) = (KINDS[n % KINDS.len()], n.to_string());
        match self.dice.below(4) {
            0 => {
                let cart = self.random_cart();
                self.note("retirements of on-demand rows by hand", &cart);
                self.w.apply(Retire::new(CART, cart).if_exists());
            }
            1 => {
                let mut kept: Vec<_> = (n % KINDS.len()..self.rows).step_by(KINDS.len()).collect();
                kept.retain(|_| !self.dice.one_in(4));
                self.note("exact declarations", (kind, &kept));
                let rows: Vec<_> = kept.iter().map(|&n| self.declaration(n)).collect();
                self.w.apply(Declare::exactly(kind, rows));
                let left = self.w.db.rows().iter().filter(|row| &*row.kind == kind).count();
                assert_eq!(left, kept.len());
            }
            _ => {
                self.note("retirements", &key);
                self.w.apply(Retire::new(kind, key).if_exists());
                if self.dice.one_in(2) {
                    self.follow_lives();
                    let row = self.declaration(n);
                    self.w.apply(row);
                }
            }
        }
    }

    /// All delayed mail comes due, and each on-demand row answers its mail and is retired.
    pub async fn retires_all_carts(&mut self) {
        let all_retired = async |fleet: &Self| {
            let cart = fleet.w.db.rows().into_iter().find(|row| &*row.kind == CART);
            ensure(cart.is_none(), || format!("{cart:?} is not retired"))?;
            fleet.lives.ids().try_for_each(|row| {
                let delayed = fleet.w.db.delayed_mail(row);
                ensure(delayed.is_empty(), || format!("{delayed:?} are not delivered"))
            })
        };
        self.within(self.ttl * 4 + secs(10), all_retired).await;
        self.follow_lives();
    }
}
