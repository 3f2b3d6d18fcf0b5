use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode};
use tokio::time::Instant;
use tower_leeway::core::Permit;
use tower_leeway::router::{Bill, DEGRADED_HEADER};
use tower_leeway::signals::read_budgets;
use tower_leeway::{Cost, Error, Verdict};

use crate::gateway::Shared;
use crate::tenant::Tenant;
use crate::usage_log::{Details, Entry};

/// One call's account. However the call ends, dropping this settles the tenant's quotas and puts
/// the call in the metrics and the usage log.
pub(crate) struct Tab {
    shared: Arc<Shared>,
    tenant: Option<Arc<Tenant>>,
    permit: Permit,
    started: Instant,
    /// Absent if the caller hung up first.
    status: Option<StatusCode>,
    /// Only for the usage log.
    details: Option<Box<Details>>,
    pub(crate) bill: Bill,
}

impl Tab {
    pub(crate) fn new(shared: Arc<Shared>, tenant: Option<Arc<Tenant>>) -> Self {
        let (permit, started, bill) = (Permit::default(), Instant::now(), Bill::default());
        let details = shared.usage_log.as_ref().map(|_| Box::default());
        Self { shared, tenant, permit, started, status: None, details, bill }
    }

    /// Estimates the call and marks it for the router. Gives its cost, if it is inference.
    pub(crate) fn mark(&mut self, request: &mut Request<Bytes>) -> Option<Cost> {
        let estimate = self.shared.router.estimate(request);
        if let Some(details) = &mut self.details {
            details.asked.clone_from(&estimate.model);
        }
        let (cost, marks) = (estimate.cost, request.extensions_mut());
        self.tenant.iter().for_each(|tenant| tenant.mark(marks));
        marks.insert(estimate);
        marks.insert(self.bill.clone());
        cost
    }

    /// Charges the call to its tenant's quotas.
    pub(crate) async fn charge(&mut self, cost: Cost) -> Result<(), Error> {
        if let Some(tenant) = &self.tenant {
            self.permit = tenant.charge(cost).await?;
        }
        Ok(())
    }

    pub(crate) fn answered(&mut self, status: StatusCode, headers: Option<&HeaderMap>) {
        self.status = Some(status);
        if let Some((details, headers)) = self.details.as_mut().zip(headers) {
            details.reading = read_budgets(headers).into_owned();
            details.is_degraded = headers.contains_key(DEGRADED_HEADER);
        }
    }
}

impl Drop for Tab {
    fn drop(&mut self) {
        let (shared, mut was_sent, mut is_reported) = (&self.shared, false, true);
        self.bill.for_each(|attempt| {
            was_sent = true;
            is_reported &=
                attempt.usage.is_some() || attempt.verdict.is_some_and(Verdict::is_unprocessed);
            shared.monitors.attempted(attempt);
        });
        let tenant = self.tenant.as_ref().map(|tenant| &*tenant.settings.name);
        if tenant.is_some() {
            let (permit, usage) = (std::mem::take(&mut self.permit), self.bill.totals().usage);
            if was_sent {
                permit.finish(None, is_reported.then_some(usage))
            } else {
                permit.refund()
            }
        }
        shared.monitors.called(tenant, self.status);
        if let Some((log, details)) = shared.usage_log.as_ref().zip(self.details.as_deref()) {
            let (status, latency) = (self.status, self.started.elapsed());
            log.write(&Entry { tenant, details, status, latency, bill: &self.bill });
        }
    }
}
