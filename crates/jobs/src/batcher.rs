//! Gives a store all that has been asked while it was busy, at once.

use tokio::sync::{mpsc, oneshot, watch};

use crate::QueueError;
use crate::op::{Op, Reply, Store};

const MOST_OPS: usize = 512;
const MOST_BYTES: usize = 8 << 20;
/// Further askers wait for a place.
const PLACES: usize = 4_096;

type Asked = (Op, oneshot::Sender<Result<Reply, QueueError>>);

/// Its task ends with the last of its clones.
#[derive(Clone, Debug)]
pub(crate) struct Batcher {
    asks: mpsc::Sender<Asked>,
    pub(crate) news: watch::Receiver<()>,
}

impl Batcher {
    pub(crate) fn start(store: impl Store) -> Self {
        let ((asks, asked), (tell, news)) = (mpsc::channel(PLACES), watch::channel(()));
        let from_others = tell.clone();
        let listening = store.listen(move || from_others.send_replace(()));
        tokio::spawn(async move {
            tokio::select! {
                () = serve(store, asked, tell) => {}
                () = listening => {}
            }
        });
        Self { asks, news }
    }

    pub(crate) async fn ask(&self, op: Op) -> Result<Reply, QueueError> {
        let gone = || QueueError::store("the queue's runtime has shut down");
        let (sender, reply) = oneshot::channel();
        self.asks.send((op, sender)).await.map_err(|_| gone())?;
        reply.await.map_err(|_| gone())?
    }
}

async fn serve(mut store: impl Store, mut asked: mpsc::Receiver<Asked>, news: watch::Sender<()>) {
    while let Some(first) = asked.recv().await {
        let (mut bytes, mut batch) = (first.0.size(), vec![first]);
        while batch.len() < MOST_OPS
            && bytes < MOST_BYTES
            && let Ok(next) = asked.try_recv()
        {
            bytes += next.0.size();
            batch.push(next);
        }
        let (ops, askers): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let is_news = ops.iter().any(Op::is_news);
        match store.apply(ops).await {
            Ok(replies) => askers
                .into_iter()
                .zip(replies)
                .for_each(|(asker, reply)| drop(asker.send(Ok(reply)))),
            // Those who came meanwhile would each wait out another timeout.
            Err(error) => {
                let later = std::iter::from_fn(|| Some(asked.try_recv().ok()?.1)).take(PLACES);
                askers
                    .into_iter()
                    .chain(later)
                    .for_each(|asker| drop(asker.send(Err(error.clone()))));
            }
        }
        if is_news {
            news.send_replace(());
        }
    }
}
