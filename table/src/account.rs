//! Tenants' accounts with the scheduler.

use crate::layout::Account;
use crate::live::{Live, bounded};
use gpufrac_policy::TenantKey;
use std::sync::atomic::Ordering::SeqCst;

impl Live {
    pub(crate) fn accounts(&self) -> &[Account] {
        let layout = self.layout();
        &layout.accounts[..bounded(&layout.header.accounts_used)]
    }

    /// If two processes of a tenant each opened an account at once, the first in the file counts.
    pub(crate) fn find_account(&self, key: TenantKey) -> Option<usize> {
        self.accounts().iter().position(|account| account.key.load(SeqCst) == key.0)
    }
}
