//! What only a file can get wrong.

use tower_leeway::jobs::Queue;
use tower_leeway_tests::millis;

#[tokio::test]
async fn a_file_that_is_not_a_queue_of_this_format_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (path, url) =
        (folder.path().join("jobs"), format!("sqlite:{}/jobs", folder.path().display()));
    let ours = "PRAGMA application_id = 0x6C656577; PRAGMA user_version = 2";
    for (change, expected) in
        [("CREATE TABLE theirs (x)", "another program's"), (ours, "in format 2")]
    {
        rusqlite::Connection::open(&path).unwrap().execute_batch(change).unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(Queue::open(&url).await.unwrap_err().to_string().contains(expected));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
    std::fs::write(&path, "text ".repeat(200)).unwrap();
    assert!(Queue::open(&url).await.unwrap_err().to_string().contains("not a database"));
    for url in ["sqlite::memory:", "sqlite:", "jobs.db"] {
        assert!(Queue::open(url).await.unwrap_err().to_string().contains("sqlite:"));
    }
}

#[tokio::test]
async fn no_lease_is_lost_while_the_file_is_locked() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("jobs");
    let queue = Queue::open(&format!("sqlite:{}", path.display())).await.unwrap();
    crate::enqueue(&queue, [crate::job("a")]).await;
    let (_, lease) = queue.take(1, millis(300)).await.unwrap().remove(0);
    let other = rusqlite::Connection::open(&path).unwrap();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    let unlock = async {
        tokio::time::sleep(millis(600)).await;
        drop(other);
    };
    assert!(tokio::join!(queue.take(1, millis(300)), unlock).0.unwrap().is_empty());
    lease.renew(millis(300)).await.unwrap();
}
