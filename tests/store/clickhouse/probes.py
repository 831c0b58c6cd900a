"""Interrupting a store, and looking at its files."""

import itertools

from backtrail.errors import StoreUnavailable
from tests.disk import readable_bytes


def before_insert(store, count, action):
    """Runs `action` just before the store's insert of that number. Gives a list that says whether it has."""
    insert, done, counter = type(store.database).insert, [], itertools.count()

    def interrupted(table, columns, rows):
        if (rows := list(rows)) and next(counter) == count:
            done.append(True)
            action()
        insert(store.database, table, columns, rows)

    store.database.insert = interrupted
    return done


def crash():
    raise StoreUnavailable("cut short")


def on_disk(store, words):
    sql = "SELECT arrayJoin(data_paths) FROM system.tables WHERE database = :name"
    folders = [folder for (folder,) in store.database.rows(sql, name=store.database.layout.database)]
    content = b"".join(map(readable_bytes, folders))
    return [word for word in words if word.encode() in content]
