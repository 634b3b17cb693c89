import java.io.FileReader;
import java.time.Duration;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.Callable;
import java.util.concurrent.FutureTask;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Tries what its user may not do, then copies a topic in transactions until its input ends. */
public class Guarded {
    static Properties config() throws Exception {
        var config = new Properties();
        config.load(new FileReader("client.properties"));
        return config;
    }

    static KafkaProducer<String, String> producer(String id) throws Exception {
        var config = config();
        config.put("transactional.id", id);
        var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer());
        producer.initTransactions();
        return producer;
    }

    static KafkaConsumer<String, String> consumer(String group, String topic) throws Exception {
        var config = config();
        config.put("group.id", group);
        config.put("group.protocol", "consumer");
        config.put("enable.auto.commit", false);
        config.put("auto.offset.reset", "earliest");
        var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer());
        consumer.subscribe(List.of(topic));
        return consumer;
    }

    static void attempt(Callable<?> forbidden) {
        try {
            forbidden.call();
        } catch (Exception error) {
            Throwable cause = error;
            while (cause.getCause() != null) cause = cause.getCause();
            System.out.println("refused: " + cause.getClass().getSimpleName());
        }
    }

    static Object poll(String group, String topic) throws Exception {
        try (var consumer = consumer(group, topic)) {
            return consumer.poll(Duration.ofSeconds(60));
        }
    }

    public static void main(String[] arguments) throws Exception {
        attempt(() -> producer("other"));
        attempt(() -> poll("other", "orders"));
        attempt(() -> poll("copier", "secrets"));
        var inputEnds = new FutureTask<>(() -> System.in.read());
        var reader = new Thread(inputEnds);
        reader.setDaemon(true);
        reader.start();
        try (var producer = producer("copier-1"); var consumer = consumer("copier", "orders")) {
            producer.beginTransaction();
            producer.send(new ProducerRecord<>("copies", "key", "aborted")).get();
            attempt(() -> producer.send(new ProducerRecord<>("orders", "key", "forged")).get());
            producer.abortTransaction();
            while (!inputEnds.isDone()) {
                var records = consumer.poll(Duration.ofMillis(100));
                if (records.isEmpty()) continue;
                producer.beginTransaction();
                records.forEach(r -> producer.send(new ProducerRecord<>("copies", r.key(), r.value())));
                producer.sendOffsetsToTransaction(records.nextOffsets(), consumer.groupMetadata());
                producer.commitTransaction();
            }
        }
    }
}
