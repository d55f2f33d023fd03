#!lua flags=no-writes
-- KEYS:   records of files and batches
-- reply:  {the time, as TIME gives it; {each record, or nil}}
return { redis.call('TIME'), redis.call('MGET', unpack(KEYS)) }
