//! Counts the transfers and the uses of each product, version and device.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gpulane::{Device, Error, Interval, Result};

#[derive(Default)]
pub struct Ledger(Mutex<Rows>);

/// By product, version and device.
type Rows = BTreeMap<(&'static str, String, String), Counts>;

#[derive(Default)]
struct Counts {
    transfers: u32,
    events: u32,
}

/// One version's line in the ledger.
pub struct Entry {
    ledger: Arc<Ledger>,
    product: &'static str,
    runs: String,
}

impl Ledger {
    fn rows(&self) -> MutexGuard<'_, Rows> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn entry(self: &Arc<Self>, product: &'static str, runs: &Interval<u32>) -> Entry {
        Entry {
            ledger: self.clone(),
            product,
            runs: format!("{runs:?}"),
        }
    }

    /// Prints the table, and fails unless each row has one transfer. A row with no events is a
    /// prefetch that came to nothing.
    pub fn report(&self) -> Result<()> {
        let rows = self.rows();
        println!("product      runs      device   events  transfers");
        for ((product, runs, device), Counts { transfers, events }) in rows.iter() {
            println!("{product:<12} {runs:<9} {device:<7} {events:>7} {transfers:>10}");
        }
        if rows.values().any(|counts| counts.transfers != 1) {
            return Err(Error::other(
                "a version did not reach a device exactly once",
            ));
        }
        Ok(())
    }
}

impl Entry {
    pub fn transferred_to(&self, device: &Device) {
        self.count(device, |counts| counts.transfers += 1);
    }

    pub fn used_on(&self, device: &Device) {
        self.count(device, |counts| counts.events += 1);
    }

    fn count(&self, device: &Device, add: fn(&mut Counts)) {
        let row = (self.product, self.runs.clone(), device.to_string());
        add(self.ledger.rows().entry(row).or_default());
    }
}
