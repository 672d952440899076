package halfbyte

import java.util.function.Consumer

/** In the order of `halfbyte_status`, which says what each means. */
enum class Status { OK, BAD_INPUT, BAD_FILE, WRONG_SOC, TOO_LONG, NO_TEMPLATE, BUSY, FAILED }

enum class End { STOP, LIMIT, CONTEXT, CANCELLED }

class HalfbyteException(val status: Status, message: String) : RuntimeException(message)

/** A temperature of 0 is greedy. A `topK` or `maxNewTokens` of 0 sets no limit. */
data class Settings(
    val temperature: Float,
    val topK: Int,
    val topP: Float,
    val repetitionPenalty: Float,
    val seed: Int,
    val maxNewTokens: Int,
)

/** `droppedTurns` counts the oldest turns that made room for this answer. */
data class Answer(
    val text: String,
    val end: End,
    val droppedTurns: Int,
    val promptTokens: Int,
    val cachedTokens: Int,
    val tokens: Int,
    val prefillSeconds: Double,
    val decodeSeconds: Double,
)

/**
 * A chat with the model whose shipped files are in `folder`. Opening and answering block, so keep them off the main
 * thread. Calls from several threads take turns, but for [cancel]. A failure is a [HalfbyteException].
 */
class Chat @JvmOverloads constructor(folder: String, system: String = "", soc: String = "") : AutoCloseable {
    private val handleLock = Any() // keeps `cancel` from a chat that is being freed
    private var handle = LongArray(1).also { checked(Native.open(utf8(folder), utf8(soc), it)) }[0]

    init {
        if (system.isNotEmpty()) runCatching { start(system) }.onFailure { close() }.getOrThrow()
    }

    /** They start as the bundle's generation_config.json says: `chat.settings = chat.settings.copy(topK = 20)`. */
    var settings: Settings
        @Synchronized get() {
            val got = DoubleArray(6).also { checked(Native.getSettings(open(), it)) }
            val (temperature, topK, topP, penalty, seed) = got
            val limit = got[5].toInt()
            return Settings(temperature.toFloat(), topK.toInt(), topP.toFloat(), penalty.toFloat(), seed.toInt(), limit)
        }

        @Synchronized set(value) = with(value) {
            checked(Native.setSettings(open(), temperature, topK, topP, repetitionPenalty, seed, maxNewTokens))
        }

    /** Starts a new chat, with this system prompt. */
    @Synchronized fun start(system: String) = checked(Native.start(open(), utf8(system)))

    /** Forgets every turn, and keeps the system prompt. */
    @Synchronized fun reset() = checked(Native.reset(open()))

    /** `onText` gets the answer as it is written, on this thread, in whole characters. */
    @JvmOverloads fun send(message: String, onText: (String) -> Unit = {}) = write(message, false, onText)

    /** Continues text that the app has rendered, outside the chat's turns. [escape] each user's message in it. */
    @JvmOverloads fun complete(text: String, onText: (String) -> Unit = {}) = write(text, true, onText)

    @Synchronized fun escape(message: String): String =
        arrayOf(ByteArray(0)).also { checked(Native.escape(open(), utf8(message), it)) }[0].decodeToString()

    /** Ends the answer that is being written. Any thread may call it. */
    fun cancel() = synchronized(handleLock) { Native.cancel(handle) }

    /** Cancels, waits for the answer to end, and frees the model. */
    override fun close() {
        cancel()
        synchronized(this) {
            synchronized(handleLock) {
                checked(Native.close(handle))
                handle = 0
            }
        }
    }

    @Synchronized private fun write(text: String, isRendered: Boolean, onText: (String) -> Unit): Answer {
        val whole = StringBuilder()
        val got = DoubleArray(7)
        checked(Native.write(open(), utf8(text), isRendered, { onText(it.decodeToString().also(whole::append)) }, got))
        val (end, dropped, prompt, cached, tokens) = got.map(Double::toInt)
        return Answer(whole.toString(), End.entries[end], dropped, prompt, cached, tokens, got[5], got[6])
    }

    private fun open() = handle.also { check(it != 0L) { "The chat is closed." } }
}

/** Which of a fleet's programs this phone should download. `folder` need only hold halfbyte.json. */
@JvmOverloads fun chooseProgram(folder: String, soc: String = ""): String =
    arrayOf(ByteArray(0)).also { checked(Native.choose(utf8(folder), utf8(soc), it)) }[0].decodeToString()

private fun utf8(text: String): ByteArray {
    if ('\u0000' in text) throw HalfbyteException(Status.BAD_INPUT, "The text holds a NUL character.")
    return text.encodeToByteArray()
}

private fun checked(status: Int) {
    if (status != 0) throw HalfbyteException(Status.entries[status], Native.error().decodeToString())
}

/** jni.cpp has these. */
private object Native {
    init {
        System.loadLibrary("halfbyte")
    }

    external fun choose(folder: ByteArray, soc: ByteArray, result: Array<ByteArray>): Int
    external fun open(folder: ByteArray, soc: ByteArray, handle: LongArray): Int
    external fun close(handle: Long): Int
    external fun start(handle: Long, system: ByteArray): Int
    external fun reset(handle: Long): Int
    external fun cancel(handle: Long)
    external fun error(): ByteArray
    external fun write(
        handle: Long, text: ByteArray, isRendered: Boolean, onText: Consumer<ByteArray>, figures: DoubleArray,
    ): Int
    external fun escape(handle: Long, message: ByteArray, result: Array<ByteArray>): Int
    external fun getSettings(handle: Long, result: DoubleArray): Int
    external fun setSettings(
        handle: Long, temperature: Float, topK: Int, topP: Float, penalty: Float, seed: Int, limit: Int,
    ): Int
}
