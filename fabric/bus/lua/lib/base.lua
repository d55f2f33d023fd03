-- What every script of a shard starts with: its parameters, the version check, and error reporting.
--
-- KEYS[1] is the shard's hash and KEYS[2] a key that never exists. While Cluster moves the slot, that
-- pair gets the script refused whole, where undeclared keys would let it fail halfway.
-- ARGV[1] holds the named parameters as JSON. Bytes follow it, as each script's header says.
local CONST = import 'schema'

local call = redis.call
local SHARD = KEYS[1]
local key_prefix = string.sub(SHARD, 1, -#'shard' - 1) -- the linker puts it before every KEY.name
local params = cjson.decode(ARGV[1])

local BATCH = 200 -- jobs that one call assigns, ends or moves; the next call goes on from there
local INLINE = CONST.INLINE

local header = call('HMGET', SHARD, 'min_version', 'settings', 'replication')
local settings_json, replication_id = header[2], header[3]
local min_version = tonumber(header[1]) or 1
if min_version > CONST.SCRIPT_VERSION then return { CONST.OUTDATED, min_version } end
if min_version < CONST.OLDEST_COMPATIBLE then
  redis.pcall('HSET', SHARD, 'min_version', CONST.OLDEST_COMPATIBLE) -- fails in a read-only script
end

local errors

-- Notes an error that the script carries on from. The caller logs it, and runs repair.lua.
-- `job` is the id of the job that it concerns, if any.
local function report(job, problem)
  errors = errors or {}
  if #errors < BATCH then
    errors[#errors + 1] = { job or '', type(problem) == 'table' and problem.err or tostring(problem) }
  end
end

-- Returns step(...), or nil after reporting its error. One bad item of a batch then stops no other.
local function guard(job, step, ...)
  local ok, result = pcall(step, ...)
  if ok then return result end
  report(job, result)
end

-- Every script returns through this, so that reported errors travel with its result.
local function reply(result)
  return errors and { CONST.WITH_ERRORS, errors, result or false } or result
end

return call, params, report, guard, reply, SHARD, BATCH, INLINE, key_prefix, settings_json, replication_id, min_version
